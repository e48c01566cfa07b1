//! A database's `url`, which is a connection string of libpq: a URL, or keywords as in `host=db dbname=shop`.

mod syntax;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use super::values::impl_config_value;

impl_config_value!(DatabaseUrl, "string");

const DEFAULT_PORT: u16 = 5432;
/// A URL with no host means the local socket, which Linux distributions put in this folder.
const SOCKET_FOLDER: &str = "/var/run/postgresql";

/// The values that a parameter may have.
enum Allowed {
    Text,
    Number,
    OneOf(&'static [&'static str]),
}

/// Returns `None` for a parameter that leasehold does not obey. A list leaves out libpq's values that leasehold
/// cannot work with, such as those of `target_session_attrs` that choose a standby.
fn allowed_values(name: &str) -> Option<Allowed> {
    use Allowed::{Number, OneOf, Text};
    Some(match name {
        "host" | "hostaddr" | "port" | "dbname" | "user" | "password" | "options" => Text,
        "application_name" | "fallback_application_name" => Text,
        "sslrootcert" | "sslcert" | "sslkey" => Text,
        "connect_timeout" | "tcp_user_timeout" => Number,
        "keepalives" | "keepalives_idle" | "keepalives_interval" | "keepalives_count" => Number,
        "sslmode" => OneOf(&["verify-full", "verify-ca", "require", "prefer", "allow", "disable"]),
        "channel_binding" => OneOf(&["require", "prefer", "disable"]),
        "target_session_attrs" => OneOf(&["read-write", "primary", "any"]),
        "load_balance_hosts" => OneOf(&["random", "disable"]),
        "client_encoding" => OneOf(&["UTF8", "utf8", "UTF-8", "utf-8", "auto"]),
        "gssencmode" => OneOf(&["disable", "prefer"]),
        "sslnegotiation" => OneOf(&["postgres"]),
        "sslcompression" => OneOf(&["0"]),
        "sslsni" => OneOf(&["1"]),
        _ => return None,
    })
}

/// A checked connection string. It shows as keywords, without the values that may hold a secret.
#[derive(Clone)]
pub(crate) struct DatabaseUrl {
    parameters: BTreeMap<String, String>,
    servers: Vec<DatabaseServer>,
}

/// One of the servers that a URL lists.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DatabaseServer {
    /// A name, an address, or the folder of a Unix socket.
    pub host: String,
    /// The address to connect to, if the URL gives one in `hostaddr`.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl DatabaseServer {
    pub fn is_socket(&self) -> bool {
        self.host.starts_with('/') && self.address.is_none()
    }
}

impl DatabaseUrl {
    /// Returns the value of the parameter that libpq knows by this name.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok()
    }

    /// The servers, in the order in which they are listed. There is at least one.
    pub fn servers(&self) -> &[DatabaseServer] {
        &self.servers
    }
}

impl FromStr for DatabaseUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parameters = BTreeMap::new();
        // As in libpq, a later value replaces an earlier one, and an empty value stands for the default.
        for (name, value) in syntax::parse(text.trim())? {
            // libpq takes this spelling of JDBC's too.
            let is_jdbc_ssl = name == "ssl" && value == "true";
            let (name, value) =
                if is_jdbc_ssl { ("sslmode".into(), "require".into()) } else { (name, value) };
            check_parameter(&name, &value)?;
            parameters.insert(name, value);
        }
        parameters.retain(|_, value| !value.is_empty());
        let mut url = Self { parameters, servers: Vec::new() };
        url.servers = list_servers(&url)?;
        Ok(url)
    }
}

fn check_parameter(name: &str, value: &str) -> Result<(), String> {
    match allowed_values(name) {
        None => {
            // A bare token that ends in =, or a part of a password that has a ?, is parsed as a name.
            let is_plain = name.chars().all(|c| c.is_ascii_alphabetic() || c == '_');
            let is_name = is_plain && !value.trim_matches('=').is_empty() && !value.contains('@');
            let shown = if is_name { name } else { "***" };
            Err(format!("the parameter {shown} would be ignored; remove it"))
        }
        _ if value.is_empty() => Ok(()),
        // The server would repeat such a value in its error, and with it a password that may be in there.
        _ if !["password", "options"].contains(&name) && has_another_parameter(value) => {
            Err(format!(
                "the value of {name} has another parameter in it; in a URL the first follows a ? and the others an &, and keywords have spaces between them and '' for no value"
            ))
        }
        Some(Allowed::Number) if value.parse::<u32>().is_err() => {
            Err(format!("{name} must be a whole number"))
        }
        Some(Allowed::OneOf(values)) if !values.contains(&value) => {
            Err(format!("{name} must be {}", values.join(" or ")))
        }
        Some(_) => Ok(()),
    }
}

fn has_another_parameter(value: &str) -> bool {
    let value = value.to_lowercase();
    ["password=", "pwd=", "user=", "sslmode="].iter().any(|parameter| value.contains(parameter))
}

/// Pairs up the lists in `host`, `hostaddr` and `port`.
fn list_servers(url: &DatabaseUrl) -> Result<Vec<DatabaseServer>, String> {
    let list = |text: Option<&str>| -> Vec<String> {
        text.iter().flat_map(|text| text.split(',')).map(|it| it.trim().to_owned()).collect()
    };
    let hosts = list(url.get("host").or(url.get("hostaddr")).or(Some(SOCKET_FOLDER)));
    let (addresses, ports) = (list(url.get("hostaddr")), list(url.get("port")));
    if !addresses.is_empty() && addresses.len() != hosts.len() {
        return Err("hostaddr must have one address for each host".to_owned());
    }
    if ports.len() > 1 && ports.len() != hosts.len() {
        return Err("port must have one port, or one for each host".to_owned());
    }
    let server = |(index, host): (usize, String)| {
        let port = ports.get(index).or(ports.first()).filter(|port| !port.is_empty());
        let port = port.map_or(Ok(DEFAULT_PORT), |port| port.parse()).map_err(|_| {
            format!("a port is not a number up to 65535; {}", syntax::ENCODING_ADVICE)
        })?;
        let address = addresses.get(index).map(|address| address.parse()).transpose();
        let address = address.or(Err("hostaddr must have IP addresses"))?;
        if host.is_empty() {
            return Err("the list of hosts has an empty entry; remove its comma".to_owned());
        }
        Ok(DatabaseServer { host, address, port })
    };
    hosts.into_iter().enumerate().map(server).collect()
}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // People put a token in place of a user's name, and some providers take a password in `options`.
        let shown = self.parameters.iter().map(|(name, value)| match name.as_str() {
            "user" | "password" | "options" => format!("{name}=***"),
            _ => format!("{name}={value}"),
        });
        formatter.write_str(&shown.collect::<Vec<_>>().join(" "))
    }
}
