//! Adds examples to the end of each command's `--help`.

use clap::Command;

/// Each example is shown in the help of the command that it runs, and of that command's parent.
const EXAMPLES: &[&str] = &[
    "leasehold init",
    "leasehold init billing --config leasehold.yaml",
    "leasehold check --config production.toml",
    "leasehold check --print | jq .jobs",
    r#"leasehold try transfer '{"from":"a","to":"b","amount":5}' --state '{"account:a":100}'"#,
    "leasehold try --message order.json --routing-key order.paid --json",
    "leasehold doctor",
    "leasehold doctor --wait 2m --json | jq -r .fix",
    "leasehold database migrate main",
    "leasehold database migrate --print > migrations/0042_leasehold.sql",
    "leasehold run",
    "leasehold run --config /etc/leasehold/leasehold.yaml",
    r#"leasehold enqueue transfer '{"from":"a","to":"b","amount":5}' --wait"#,
    r#"leasehold enqueue receipt '{"to":"a"}' --id r-81 --delay 5m"#,
    "leasehold enqueue report null --header tenant=north --at 2027-01-15T03:00:00+02:00",
    "leasehold enqueue transfer < transfers.jsonl",
    "leasehold result transfer t-81",
    "leasehold job transfer t-81",
    "leasehold state get account:a account:b",
    r#"leasehold state set fees '{"flat":1}'"#,
    "leasehold state set maintenance true --expiry 1h",
    "leasehold state delete account:a account:b",
    "leasehold state list account:",
    "leasehold state watch account:a",
    "leasehold state history account:a --limit 10",
    "leasehold state export --records > backup.jsonl",
    "leasehold state import backup.jsonl",
    "leasehold state accept-loss",
    "leasehold lock run --write fees --timeout 1m -- ./migrate.sh",
    "leasehold lock list account:",
    "leasehold lock list --json | jq 'select(.waiters != []) | .key'",
    "leasehold status",
    "leasehold status --json | jq '.queues[] | select(.dead > 0) | .name'",
    "leasehold pause bank",
    "leasehold resume bank",
    "leasehold cancel transfer t-81",
    "leasehold cancel transfer t-81 --undo",
    "leasehold cancel 5f0c6a1e-3b7d-4c58-9a42-0d1e8b6f7c93",
    "leasehold dead list bank --reason exhausted --limit 10",
    "leasehold dead list bank --since 2h --json | jq .payload",
    "leasehold dead summary bank",
    "leasehold dead replay bank --error timeout",
    "leasehold dead replay bank --id t-81",
    "leasehold dead replay bank --job transfer --rate 10/s",
    "leasehold dead purge bank --reason rejected",
    "leasehold dead purge bank --yes",
    "leasehold delayed summary bank",
    "leasehold delayed list bank --reason retry --until 10m",
    "leasehold delayed run bank --error timeout --rate 50/s",
    "leasehold order list shop",
    "leasehold order list shop order:81 --json",
    "leasehold order skip shop order:81",
    "leasehold install /opt/leasehold",
    "leasehold completions bash > ~/.local/share/bash-completion/completions/leasehold",
    "leasehold completions zsh > ~/.zfunc/_leasehold",
    "leasehold completions fish > ~/.config/fish/completions/leasehold.fish",
];

const ROOT_EXAMPLES: &str = "Examples:
  leasehold init         Write a config and a handler to start from
  leasehold run          Run the daemon
  leasehold status       See what the fleet is doing
  leasehold help dead    Each command's help has examples of its own";

pub(super) fn attach(root: Command) -> Command {
    root.after_help(ROOT_EXAMPLES)
        .mut_subcommands(|command| attach_to_subcommand("leasehold", command))
}

fn attach_to_subcommand(parent: &str, command: Command) -> Command {
    let path = format!("{parent} {}", command.get_name());
    let lines = EXAMPLES.iter().filter(|line| format!("{line} ").starts_with(&format!("{path} ")));
    let help = lines.fold("Examples:".to_owned(), |help, line| format!("{help}\n  {line}"));
    command.after_help(help).mut_subcommands(|command| attach_to_subcommand(&path, command))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::command_with_examples;

    #[test]
    fn every_example_is_a_valid_command_line() {
        for example in EXAMPLES {
            let words = example.split(' ').take_while(|word| !["|", "<", ">"].contains(word));
            let parsed = command_with_examples()
                .try_get_matches_from(words.map(|word| word.trim_matches('\'')));
            assert!(parsed.is_ok(), "{example}: {parsed:?}");
        }
    }

    #[test]
    fn every_command_has_an_example() {
        let mut commands = vec![command_with_examples()];
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().unwrap().to_string();
            assert!(help.contains("leasehold "), "{} has none", command.get_name());
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
