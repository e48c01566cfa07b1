use super::DatabaseUrl;

/// Describes a URL as its servers, its user, its password and its database.
fn meaning(text: &str) -> String {
    let url: DatabaseUrl = text.parse().unwrap();
    let servers = url.servers().iter().map(|server| {
        let address = server.address.map(|it| format!("({it})")).unwrap_or_default();
        format!("{}{address}:{}", server.host, server.port)
    });
    let login = ["user", "password", "dbname"].map(|name| url.get(name).unwrap_or("-"));
    format!("{} | {}", servers.collect::<Vec<_>>().join(" "), login.join(" | "))
}

#[test]
fn each_form_means_what_it_does_to_libpq() {
    let cases = [
        ("postgres://app:pw@db/shop", "db:5432 | app | pw | shop"),
        (" postgresql://db:6432\n", "db:6432 | - | - | -"),
        ("postgresql://app@/shop?host=/run/postgresql", "/run/postgresql:5432 | app | - | shop"),
        ("postgres://app@%2Frun%2Fpostgresql/shop", "/run/postgresql:5432 | app | - | shop"),
        ("postgres:///shop", "/var/run/postgresql:5432 | - | - | shop"),
        ("postgres://a:1,b,[::1]:3/shop", "a:1 b:5432 ::1:3 | - | - | shop"),
        ("postgres:///shop?host=a,b&port=7", "a:7 b:7 | - | - | shop"),
        ("postgres://a:1/x?host=b&dbname=y&user=me@azure", "b:1 | me@azure | - | y"),
        ("postgres://app:p@s?s#%2F+@db/a%20b", "db:5432 | app | p@s?s#/+ | a b"),
        ("host=db dbname=shop", "db:5432 | - | - | shop"),
        ("host = a,b\tport=1,2 user='' dbname = 'a b'", "a:1 b:2 | - | - | a b"),
        (r"host=db password='it\'s \\ a=b' user=a\ b", r"db:5432 | a b | it's \ a=b | -"),
        ("password=a://b host=db hostaddr=10.0.0.1", "db(10.0.0.1):5432 | - | a://b | -"),
        ("hostaddr=::1", "::1(::1):5432 | - | - | -"),
    ];
    for (text, expected) in cases {
        assert_eq!(meaning(text), expected, "{text}");
    }
}

#[test]
fn a_mistake_is_named_and_no_value_is_repeated() {
    let cases = [
        ("mysql://app:s3cret@db/shop?a=b", "must start with postgres://"),
        ("postgresql+psycopg://app:s3cret@db/shop", "must start with postgres://"),
        ("s3cret", "must start with postgres://"),
        ("postgres://app:s3cret/x@db/shop", "an @ after its host"),
        ("postgres://app:s3cret/shop", "a port is not a number"),
        ("postgres://db/shop#s3cret", "from # on"),
        ("postgres://db/shop?s3cret", "has no value"),
        ("postgres://db/shop?s3cret==", "the parameter *** would be ignored"),
        ("postgres://db/shop?pgbouncer=s3cret", "the parameter pgbouncer would be ignored"),
        ("postgres://db/shop?sslmode=s3cret", "sslmode must be verify-full or"),
        ("postgres://a,b/shop?target_session_attrs=standby", "must be read-write or"),
        ("postgres://app@db/shop&password=s3cret", "dbname has another parameter"),
        ("postgres://db?user=me@corp&password=s3cret", "has another parameter"),
        ("host=db dbname= password=s3cret", "dbname has another parameter"),
        ("host=db;Password=s3cret", "host has another parameter"),
        ("postgres://app:1/x?secret=y@db/shop", "the parameter *** would be ignored"),
        ("postgres://app:s3cret%ff@db/shop", "not UTF-8"),
        ("postgres://a,/shop", "an empty entry"),
        ("host=db connect_timeout=s3cret", "must be a whole number"),
        ("host=db password=my s3cret dbname=shop", "in single quotes"),
        ("host=db password='s3cret", "closing quote"),
        ("host=a,b,c port=1,2", "one for each host"),
        ("host=a,b hostaddr=::1", "one address for each host"),
    ];
    for (text, expected) in cases {
        let error = text.parse::<DatabaseUrl>().err().unwrap_or_default();
        assert!(error.contains(expected) && !error.contains("s3cret"), "{text}: {error}");
    }
}

#[test]
fn it_shows_without_its_secrets() {
    let url: DatabaseUrl = "postgres://app:pw@db/shop?ssl=true&options=pw".parse().unwrap();
    let shown = "dbname=shop host=db options=*** password=*** sslmode=require user=***";
    assert_eq!(url.to_string(), shown);
}
