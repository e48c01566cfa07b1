//! Plain lapin and redis: the benchmark's publisher, and the loops that show the servers' limits.

mod loops;
mod publish;

use anyhow::Result;
use clap::{Parser, Subcommand};
use lapin::{Connection, ConnectionProperties};

#[derive(Parser)]
struct Arguments {
    amqp_url: String,
    queue: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Publishes persistent jobs, and waits until all are confirmed.
    Publish(publish::Plan),
    /// Runs no-op jobs, and acks them in batches.
    BatchedAck,
    /// Runs locked jobs, with one Lua call to lock and read and one to write and release.
    TwoCall(loops::TwoCall),
    /// Copies each message to a new quorum queue, and acks it once the copy is confirmed.
    Copy { to: String },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Arguments { amqp_url, queue, command } = Arguments::parse();
    let connection = Connection::connect(&amqp_url, ConnectionProperties::default()).await?;
    let channel = connection.create_channel().await?;
    match command {
        Command::Publish(plan) => plan.publish(&channel, &queue).await?,
        Command::BatchedAck => loops::batched_ack(&channel, &queue).await?,
        Command::TwoCall(settings) => settings.run(&channel, &queue).await?,
        Command::Copy { to } => {
            // With a connection of their own, the copies' flow control holds up no ack.
            let other = Connection::connect(&amqp_url, ConnectionProperties::default()).await?;
            loops::copy(&channel, &queue, &other.create_channel().await?, &to).await?;
        }
    }
    Ok(connection.close(200, "done".into()).await?)
}
