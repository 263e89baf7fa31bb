mod changes;
mod healing;
mod readings;

use rayfleet_resources::ray::RayService;
use serde_json::json;

use super::cast::Goal;
use crate::samples;

const CONFIG: &str = "applications: [{name: chat, import_path: 'chat:app'}]";

fn service(edits: &[(&str, &str)]) -> RayService {
    let spec = json!({"serveConfigV2": CONFIG, "rayClusterConfig": samples::parse(samples::SPEC)});
    samples::object("chat", samples::edited(spec, edits))
}

fn goal(edits: &[(&str, &str)]) -> Goal {
    Goal::of(&service(edits)).unwrap()
}
