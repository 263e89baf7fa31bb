use std::error::Error;

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=bodies.proto");
    let descriptors = protox::compile(["bodies.proto"], ["."])?;
    let encoded = descriptors.encode_to_vec();
    // Ordered maps, so that the same body always makes the same spec.
    prost_build::Config::new().btree_map(["."]).compile_fds(descriptors)?;
    let mut json = pbjson_build::Builder::new();
    json.register_descriptors(&encoded)?
        .btree_map(["."])
        .use_integers_for_enums()
        .ignore_unknown_fields();
    Ok(json.build(&[".bodies"])?)
}
