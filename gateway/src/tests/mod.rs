//! Tests of the whole gateway but for its link to the control plane, against faults that a real Ray cannot be made to show on cue.

mod applications;
mod bad_copies;
mod choice;
mod evidence;
mod failures;
mod front_door;
mod grpc;
mod harness;
mod imports;
mod limits;
mod links;
mod mock_copy;
mod mock_engine;
mod mock_member;
mod models;
mod protocols;
mod replicas;
mod token_streams;
mod waking;
