//! The whole gateway but for its link, against faults that a real Ray cannot be made to show on cue.

mod choice;
mod copy;
mod failures;
mod grpc;
mod limits;
mod protocols;
mod rig;
