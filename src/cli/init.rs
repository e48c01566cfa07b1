//! `leasehold init`.

use std::path::{Path, PathBuf};

use super::output;
use crate::error::Error;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Where to write them; by default, the current directory
    directory: Option<PathBuf>,
}

pub(super) fn run(arguments: &Arguments, config: &Path) -> Result<(), Error> {
    let config = arguments.directory.clone().unwrap_or_default().join(config);
    let starter = match config.extension().and_then(|extension| extension.to_str()) {
        Some("toml") => include_str!("starter/leasehold.toml"),
        Some("yaml" | "yml") => include_str!("starter/leasehold.yaml"),
        _ => return Err(Error::invalid("the config's name must end in .toml, .yaml or .yml")),
    };
    let directory = config.parent().unwrap_or(Path::new(""));
    let files = [
        (config.clone(), starter),
        (directory.join("handler.py"), include_str!("starter/handler.py")),
    ];
    if let Some((path, _)) = files.iter().find(|(path, _)| path.exists()) {
        return Err(Error::invalid(format!(
            "{} exists already; remove it, or name another directory",
            path.display()
        )));
    }
    for (path, text) in &files {
        let written = std::fs::create_dir_all(directory).and_then(|()| std::fs::write(path, text));
        written
            .map_err(|cause| Error::other(format!("cannot write {}: {cause}", path.display())))?;
        output::note(format_args!("Wrote {}", path.display()));
    }
    output::note(
        r#"Next, from that directory:
  leasehold try greet '{"name": "Ada"}'               # needs no server
  leasehold run                                       # needs RabbitMQ and Redis
  leasehold enqueue greet '{"name": "Ada"}' --wait"#,
    );
    Ok(())
}
