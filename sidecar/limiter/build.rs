fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../proto/gossip.proto");
    prost_build::compile_fds(protox::compile(["gossip.proto"], ["../proto"])?)?;
    Ok(())
}
