//! Which members have a copy, and which of the copies are active.

pub mod candidates;
pub mod dependencies;
pub mod eviction;
pub mod failback;
pub mod new_copies;
pub mod overflow;
pub mod preemption;
pub mod ranking;
pub mod removal;
pub mod roles;
pub mod waiting;
