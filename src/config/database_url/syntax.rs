//! Cuts a connection string of libpq into its parameters, in either of its two forms.
//!
//! The URL form is not a standard URL, as it may have several hosts or none. No error repeats a part of
//! the text, as any part may be a password.

use percent_encoding::percent_decode_str;

pub(super) const ENCODING_ADVICE: &str =
    "percent-encode a / ? # or @ in its password, or give the password in `password`";

/// Names and values, in the order in which they are written.
type Parameters = Vec<(String, String)>;

pub(super) fn parse(text: &str) -> Result<Parameters, String> {
    if let Some(url) = text.strip_prefix("postgres://").or(text.strip_prefix("postgresql://")) {
        return parse_url(url);
    }
    let first_word = text.split(|c: char| c == '=' || c.is_whitespace()).next().unwrap_or_default();
    if first_word.contains(':') || !text.contains('=') {
        return Err("must start with postgres:// or postgresql://, or be keywords as in \
                    \"host=db dbname=shop\""
            .to_owned());
    }
    parse_keywords(text)
}

/// Parses what follows the scheme in `postgres://user:password@host:port,host:port/dbname?name=value`.
fn parse_url(url: &str) -> Result<Parameters, String> {
    let before_path = url.split('/').next().unwrap_or_default();
    let (login, rest) = before_path.rfind('@').map_or(("", url), |at| (&url[..at], &url[at + 1..]));
    if rest.contains('#') {
        return Err(
            "the part from # on would be ignored; remove it, or write a # as %23".to_owned()
        );
    }
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    // A password with a bare / ends the host early, and the rest of it would pass for the database's name.
    if dbname.contains('@') {
        return Err(format!("this URL has an @ after its host; {ENCODING_ADVICE}"));
    }
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(split_host_and_port).unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let mut parameters =
        vec![("user", user), ("password", password), ("host", &hosts), ("port", &ports)];
    parameters.push(("dbname", dbname));
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        parameters.push(pair.split_once('=').ok_or("a parameter has no value; write NAME=VALUE")?);
    }
    let decode = |text| match percent_decode_str(text).decode_utf8() {
        Ok(decoded) => Ok(decoded.into_owned()),
        Err(_) => Err("a % begins bytes that are not UTF-8; write a % itself as %25".to_owned()),
    };
    parameters.into_iter().map(|(name, value)| Ok((decode(name)?, decode(value)?))).collect()
}

fn split_host_and_port(server: &str) -> (&str, &str) {
    match server.strip_prefix('[').and_then(|address| address.split_once(']')) {
        Some((address, port)) => (address, port.strip_prefix(':').unwrap_or(port)),
        None => server.split_once(':').unwrap_or((server, "")),
    }
}

/// Parses `name=value name = 'a value'`. In a value, a backslash makes the next character plain.
fn parse_keywords(mut text: &str) -> Result<Parameters, String> {
    let mut parameters = Vec::new();
    while !text.is_empty() {
        let (name, rest) = text
            .split_once('=')
            .filter(|(name, _)| !name.trim_end().contains(char::is_whitespace))
            .ok_or("a keyword has no =; put a value that has a space in single quotes")?;
        let rest = rest.trim_start();
        let is_quoted = rest.starts_with('\'');
        let mut characters = rest[usize::from(is_quoted)..].chars();
        let mut value = String::new();
        loop {
            match characters.next() {
                None if is_quoted => return Err("a value lacks its closing quote".to_owned()),
                None => break,
                Some('\'') if is_quoted => break,
                Some(space) if space.is_whitespace() && !is_quoted => break,
                Some('\\') => value.extend(characters.next()),
                Some(other) => value.push(other),
            }
        }
        parameters.push((name.trim_end().to_owned(), value));
        text = characters.as_str().trim_start();
    }
    Ok(parameters)
}
