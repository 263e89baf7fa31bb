//! Which revision each copy runs, and whether the newest one is good.

pub mod evidence;
pub mod incremental;
pub mod relocation;
pub mod trial;
pub mod updates;
