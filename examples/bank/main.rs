//! Moves money between two accounts: `bank.py` in Rust, inside the daemon's own process.
//!
//! There is no locking here. leasehold holds both accounts while a job runs, and commits both
//! balances in one step.

use std::process::ExitCode;

use leasehold::{Done, Failure, Handlers, Job};
use serde::Deserialize;

#[derive(Deserialize)]
struct Transfer {
    from: String,
    to: String,
    amount: i64,
}

async fn transfer(job: Job<Transfer>) -> Result<Done, Failure> {
    let Transfer { from, to, amount } = &job.payload;
    if from == to {
        return Ok(Done::new());
    }
    let (from, to) = (format!("account:{from}"), format!("account:{to}"));
    let debited = job.state::<i64>(&from)?.unwrap_or(0).checked_sub(*amount);
    let credited = job.state::<i64>(&to)?.unwrap_or(0).checked_add(*amount);
    let (debited, credited) =
        debited.zip(credited).ok_or_else(|| Failure::reject("a balance would overflow"))?;
    Ok(Done::new().set(from, &debited)?.set(to, &credited)?)
}

fn main() -> ExitCode {
    leasehold::main(Handlers::new().with("transfer", transfer))
}
