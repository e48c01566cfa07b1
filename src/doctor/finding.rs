//! A *finding*, which is one thing that a check reports, and helpers that all checks share.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Severity {
    /// The set-up would lose or stall a job.
    Problem,
    /// The set-up may lose or stall a job, and we cannot see whether it does.
    Warning,
    /// The set-up is as somebody chose, and has a cost that they should know.
    Note,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Finding {
    pub severity: Severity,
    /// The server, the work queue or the job that the finding is about.
    pub subject: String,
    pub what: String,
    /// What the operator should do. If there is a command for that, it stands at the end, after
    /// "run: ".
    pub fix: Option<String>,
    /// The work queue that the finding is about, for the log's field `queue`.
    #[serde(skip)]
    pub queue: Option<String>,
}

impl Finding {
    pub(super) fn new(severity: Severity, subject: &str, what: impl ToString) -> Self {
        let (subject, what) = (subject.to_owned(), what.to_string());
        Self { severity, subject, what, fix: None, queue: None }
    }

    pub(super) fn of_queue(severity: Severity, queue: &str, what: impl ToString) -> Self {
        let finding = Self::new(severity, &format!("queue {queue}"), what);
        Self { queue: Some(queue.to_owned()), ..finding }
    }

    pub(super) fn fix(self, fix: impl ToString) -> Self {
        Self { fix: Some(fix.to_string()), ..self }
    }
}

/// Returns the text of a fix that is one command, quoted for a shell.
pub(super) fn command_fix(words: &[&str]) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./".contains(c);
    let quoted = words.iter().map(|word| match !word.is_empty() && word.chars().all(is_plain) {
        true => (*word).to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    });
    format!("run: {}", quoted.collect::<Vec<_>>().join(" "))
}

/// Whether a version such as "3.9.13" is before `oldest`. A version that we cannot parse is not.
pub(super) fn is_before(version: &str, oldest: (u32, u32)) -> bool {
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|version| version < oldest)
}
