//! Tests of the whole gateway but for its link, against faults that a real Ray cannot be made to show on cue.

mod applications;
mod bad_copies;
mod choice;
mod failures;
mod grpc;
mod harness;
mod imports;
mod limits;
mod mock_copy;
mod protocols;
mod replicas;
mod waking;
