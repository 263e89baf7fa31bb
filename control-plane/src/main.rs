//! `rayfleet-control-plane`.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    rayfleet_control_plane::run().await
}
