use clap::Parser;
use headgate_operator::Settings;
use tracing_subscriber::{filter::Targets, prelude::*};

// Two threads carry thousands of streams, whatever the size of the node.
#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let settings = Settings::parse();
    // Libraries stay quiet: at debug level they print Secrets and tokens.
    let levels = Targets::new()
        .with_default(tracing::Level::ERROR)
        .with_target("headgate_operator", settings.log_level);
    let json = tracing_subscriber::fmt::layer().json().flatten_event(true);
    tracing_subscriber::registry().with(json).with(levels).init();
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    Ok(headgate_operator::run(settings).await?)
}
