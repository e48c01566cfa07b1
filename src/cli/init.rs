//! `leasehold init` writes a starter config and handler, or a config for a Celery or Dramatiq app.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::output;
use crate::error::Error;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Where to write; by default, the current directory
    directory: Option<PathBuf>,
    /// Write the config for a Celery app, named as for `celery --app`
    #[arg(long, value_name = "APP", group = "framework")]
    celery: Option<String>,
    /// Write the config for Dramatiq's actors, in modules named as for `dramatiq`
    #[arg(long, value_name = "MODULE", num_args = 1.., group = "framework")]
    dramatiq: Vec<String>,
    /// The Python that has the app, and leasehold's package
    #[arg(long, value_name = "PROGRAM", default_value = "python3", requires = "framework")]
    python: String,
    /// With --celery: the options that you give `celery worker`, such as --pool gevent
    #[arg(
        last = true,
        value_name = "WORKER OPTIONS",
        requires = "celery",
        conflicts_with = "dramatiq"
    )]
    worker_options: Vec<String>,
}

const OWNER_ONLY_MODE: u32 = 0o600;
/// The usual mode of a new file, which the umask narrows.
const DEFAULT_MODE: u32 = 0o666;

const NEXT_FOR_THE_STARTER: &str = r#"Next, from that directory:
  leasehold try greet '{"name": "Ada"}'               # needs no server
  leasehold run                                       # needs RabbitMQ and Redis
  leasehold enqueue greet '{"name": "Ada"}' --wait"#;

const NEXT_FOR_A_FRAMEWORK: &str =
    "It holds no password. Any that the app has are in .leasehold/, which Git ignores.
Next, from that directory, beside your present workers or in their place:
  leasehold run";

pub(super) fn run(arguments: &Arguments, config: &Path) -> Result<(), Error> {
    let config = arguments.directory.clone().unwrap_or_default().join(config);
    let (format, starter) = match config.extension().and_then(|extension| extension.to_str()) {
        Some("toml") => ("toml", include_str!("starter/leasehold.toml")),
        Some("yaml" | "yml") => ("yaml", include_str!("starter/leasehold.yaml")),
        _ => return Err(Error::invalid("the config's name must end in .toml, .yaml or .yml")),
    };
    refuse_existing(&config)?;
    let (module, app) = match (&arguments.celery, arguments.dramatiq.as_slice()) {
        (Some(app), _) => ("leasehold.celery", std::slice::from_ref(app)),
        (None, []) => return write_starter(&config, starter),
        (None, modules) => ("leasehold.dramatiq", modules),
    };
    create_file(&config, &generate_config(arguments, module, app, format)?, OWNER_ONLY_MODE)?;
    output::note(NEXT_FOR_A_FRAMEWORK);
    Ok(())
}

fn write_starter(config: &Path, starter: &str) -> Result<(), Error> {
    let handler = config.with_file_name("handler.py");
    refuse_existing(&handler)?;
    create_file(config, starter.as_bytes(), DEFAULT_MODE)?;
    create_file(&handler, include_bytes!("starter/handler.py"), DEFAULT_MODE)?;
    output::note(NEXT_FOR_THE_STARTER);
    Ok(())
}

/// Has leasehold's Python package generate the config, as only that package knows the frameworks.
fn generate_config(
    Arguments { python, directory, worker_options, .. }: &Arguments,
    module: &str,
    app: &[String],
    format: &str,
) -> Result<Vec<u8>, Error> {
    // Python imports the app from the directory in which the daemon will run it.
    let directory = directory.as_deref().unwrap_or(Path::new("."));
    let cannot_run = |cause| {
        let advice = "name another with --python";
        Error::invalid(format!("cannot run {python} in {}: {cause}; {advice}", directory.display()))
    };
    let generated = Command::new(python)
        .args(["-m", module, "--print-config", format, "--python", python])
        .args(worker_options)
        .arg("--")
        .args(app)
        .current_dir(directory)
        .stderr(Stdio::inherit())
        .output()
        .map_err(cannot_run)?;
    if !generated.status.success() {
        return Err(Error::invalid(format!(
            "{python} could not read the app; the reason is above. It needs the app's own packages and \
             settings, and leasehold's package: pip install ./python, in a clone of leasehold"
        )));
    }
    Ok(generated.stdout)
}

fn refuse_existing(path: &Path) -> Result<(), Error> {
    if path.exists() {
        return Err(Error::invalid(format!(
            "{} exists already; remove it, or name another directory",
            path.display()
        )));
    }
    Ok(())
}

fn create_file(path: &Path, text: &[u8], mode: u32) -> Result<(), Error> {
    std::fs::create_dir_all(path.parent().unwrap_or(Path::new("")))
        .and_then(|()| File::options().write(true).create_new(true).mode(mode).open(path))
        .and_then(|mut file| file.write_all(text))
        .map_err(|cause| Error::other(format!("cannot write {}: {cause}", path.display())))?;
    output::note(format_args!("Wrote {}", path.display()));
    Ok(())
}
