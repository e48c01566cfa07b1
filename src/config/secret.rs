//! Passwords, tokens and URLs that are masked when printed, and the files that hold secrets.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use url::Url;

use super::values::impl_config_value;

const MASK: &str = "***";
/// The parameters that the AMQP client reads from a URL. None of them is a secret.
pub(super) const AMQP_PARAMETERS: [&str; 5] =
    ["heartbeat", "connection_timeout", "frame_max", "channel_max", "auth_mechanism"];

impl_config_value!(Secret, ["string", "number", "boolean"]);
impl_config_value!(SecretUrl, "string");

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub(crate) struct UnreadableCredentialFile {
    path: PathBuf,
    cause: std::io::Error,
}

pub(super) fn read_file(path: &Path) -> Result<String, UnreadableCredentialFile> {
    std::fs::read_to_string(path)
        .map_err(|cause| UnreadableCredentialFile { path: path.to_owned(), cause })
}

/// Text that shows as `***` everywhere but through `expose`.
#[derive(Clone)]
pub(crate) struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Reads the secret from `file`, without the byte order mark and line ends that editors add. If no
    /// file is named, the secret is `inline`.
    pub(super) fn read(
        inline: &Option<Self>,
        file: &Option<PathBuf>,
    ) -> Result<Option<Self>, UnreadableCredentialFile> {
        let Some(file) = file else { return Ok(inline.clone()) };
        let text = read_file(file)?;
        Ok(Some(Self(
            text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned(),
        )))
    }
}

impl FromStr for Secret {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(MASK)
    }
}

/// A URL that shows without the parts in which people put a password or a token.
#[derive(Clone)]
pub(crate) struct SecretUrl(Url);

impl SecretUrl {
    pub fn expose(&self) -> &Url {
        &self.0
    }

    /// The host's name or address, without the brackets of IPv6.
    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn username(&self) -> Option<String> {
        Some(self.0.username()).filter(|name| !name.is_empty()).map(decode)
    }

    pub fn password(&self) -> Option<Secret> {
        self.0.password().map(decode).map(Secret)
    }

    /// The path, without its first slash.
    pub fn path(&self) -> String {
        decode(self.0.path().strip_prefix('/').unwrap_or_default())
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl FromStr for SecretUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FIX: &str =
            "percent-encode a / ? # or @ in its password, or give the password in `password`";
        let url = Url::parse(text.trim())
            .map_err(|cause| format!("this is not a URL ({cause}); {FIX}"))?;
        if !url.has_host() {
            return Err("this URL has no host; write it as scheme://host:port".to_owned());
        }
        // A password with a bare / ? or # ends the host early, and would be printed as the path.
        if url[url::Position::BeforePath..].contains('@') && !url.scheme().starts_with("http") {
            return Err(format!("this URL has an @ after its host; {FIX}"));
        }
        Ok(Self(url))
    }
}

impl fmt::Display for SecretUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut url = self.0.clone();
        if url.password().is_some() {
            url.set_password(Some(MASK)).map_err(|()| fmt::Error)?;
        } else if !url.username().is_empty() {
            // Many clients take a lone name for the password.
            url.set_username(MASK).map_err(|()| fmt::Error)?;
        }
        if let Some(query) = self.0.query() {
            let is_public = |pair: &str| {
                let (name, value) = pair.split_once('=').unwrap_or_default();
                let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
                is_plain && url.scheme().starts_with("amqp") && AMQP_PARAMETERS.contains(&name)
            };
            let shown = query.split('&').map(|pair| if is_public(pair) { pair } else { MASK });
            let mut shown: Vec<_> = shown.collect();
            shown.dedup();
            url.set_query(Some(&shown.join("&")));
        }
        if url.fragment().is_some() {
            url.set_fragment(Some(MASK));
        }
        url.fmt(formatter)
    }
}
