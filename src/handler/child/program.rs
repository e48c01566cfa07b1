//! A handler's command, which is looked up and checked once, and then started many times.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use tokio::process::Command;

use crate::config::HandlerConfig;

pub(in crate::handler) struct Program {
    /// The program's name, as the config gives it.
    name: String,
    path: PathBuf,
    arguments: Vec<String>,
    environment: Vec<(OsString, OsString)>,
    dir: Option<PathBuf>,
}

impl Program {
    /// Finds the program as a shell in its `dir` and with its `env` would.
    pub fn find(config: &HandlerConfig) -> Result<Self, String> {
        let (name, arguments) = config.command.split_first().ok_or("`command` is empty")?;
        if config.command.iter().any(|word| word.contains('\0')) {
            return Err("`command` cannot hold a NUL character".into());
        }
        // The daemon's own settings hold the servers' passwords.
        let inherited = std::env::vars_os().filter(|(name, _)| !is_daemon_setting(name));
        let mut environment: Vec<_> = inherited.collect();
        for (name, value) in &config.env {
            if name.is_empty() || name.contains(['=', '\0']) || value.expose().contains('\0') {
                return Err(format!(
                    "`env` cannot hold {name:?}: a name has no = or NUL, and a value no NUL"
                ));
            }
            environment.push((name.into(), value.expose().into()));
        }

        let dir = config.dir.as_deref().unwrap_or(".".as_ref());
        let dir = std::path::absolute(dir).ok().filter(|dir| dir.is_dir()).ok_or_else(|| {
            format!(
                "the `dir` {dir:?} is not a directory; a relative one starts at the daemon's own"
            )
        })?;
        let search_path = environment
            .iter()
            .rfind(|(name, _)| name == "PATH")
            .map(|(_, search_path)| search_path);
        let path = which::which_in(name, search_path, &dir).map_err(|_| {
            let place = if name.contains('/') {
                format!("from {}", dir.display())
            } else {
                "in PATH".to_owned()
            };
            format!(
                "the command {name:?} is not found {place}, or is not executable; \
                 give the program and each argument as separate elements of `command`"
            )
        })?;
        let dir = config.dir.is_some().then_some(dir);
        Ok(Self { name: name.clone(), path, arguments: arguments.to_vec(), environment, dir })
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.path);
        command
            .args(&self.arguments)
            .env_clear()
            .envs(self.environment.iter().map(|(name, value)| (name, value)));
        if let Some(dir) = &self.dir {
            command.current_dir(dir);
        }
        command
    }

    pub fn cannot_start(&self, cause: &io::Error) -> String {
        let lacks_interpreter = cause.kind() == io::ErrorKind::NotFound && self.path.exists()
            || cause.raw_os_error() == Some(nix::libc::ENOEXEC);
        let advice = if lacks_interpreter { "; check its #! line" } else { "" };
        format!("cannot start the command {:?}: {cause}{advice}", self.name)
    }
}

/// Whether an environment variable sets a key of the config. The config reads such names in upper
/// or lower case.
fn is_daemon_setting(name: &OsString) -> bool {
    name.to_ascii_uppercase().as_encoded_bytes().starts_with(b"LEASEHOLD__")
}
