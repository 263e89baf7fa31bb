//! The rules of `docs/architecture.md`. The checker shares no logic with the planner or the core: it looks at what
//! is stored, at what the simulation has delivered, and at what is really so.

mod drills;
pub mod effects;
pub mod idle;
mod incremental;
pub mod plans;
