//! Tests of loading, validating and reloading whole configs, and of the files in `config/`.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::Config;
use super::file_format::FileFormat;

pub(super) fn project_file(name: &str) -> String {
    std::fs::read_to_string(format!("{}/config/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The reference file with its examples switched on.
fn every_key() -> String {
    project_file("leasehold.toml")
        .replace("\n#~ ", "\n")
        .replace("amqp://", "amqps://")
        .replace("redis://", "rediss://")
}

fn printed(text: &str) -> Value {
    serde_json::to_value(Config::from_toml(text).unwrap()).unwrap()
}

fn collect_names(value: &Value, names: &mut BTreeSet<String>) {
    for (name, below) in value.as_object().into_iter().flatten() {
        names.insert(name.clone());
        collect_names(below, names);
    }
    value.as_array().into_iter().flatten().for_each(|below| collect_names(below, names));
}

#[test]
fn the_published_schema_is_the_generated_one() {
    let fix = "run: cargo run -- check --schema > config/leasehold.schema.json";
    assert!(project_file("leasehold.schema.json").trim_end() == Config::schema(), "{fix}");
}

#[test]
fn the_reference_shows_the_real_defaults() {
    let bare = r#"
        redis.url = "redis://127.0.0.1:6379"
        jobs.transfer = { queue = "bank", handler = { kind = "process", command = ["python3", "bank.py"] } }"#;
    assert_eq!(printed(&project_file("leasehold.toml")), printed(bare));
}

#[test]
fn the_reference_shows_every_key() {
    let mut shown = BTreeSet::new();
    Config::from_toml(&every_key()).unwrap();
    let file = config::File::from_str(&every_key(), FileFormat::Toml);
    let written = config::Config::builder().add_source(file).build().unwrap();
    collect_names(&written.try_deserialize().unwrap(), &mut shown);
    let schema: Value = serde_json::from_str(&Config::schema()).unwrap();
    let sections = schema["definitions"].as_object().unwrap().values().chain([&schema]);
    let keys: BTreeSet<String> = sections
        .filter_map(|section| section["properties"].as_object())
        .flat_map(|keys| keys.keys().cloned())
        .collect();
    assert!(keys.len() > 50);
    assert_eq!(keys.difference(&shown).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn printing_shows_no_secret() {
    let text =
        every_key().replace("guest:guest", "guest:hunter2").replace("/jobs", "/jobs?key=hunter2");
    let printed = printed(&text).to_string();
    for secret in ["hunter2", "characters @ all", "own", "random text", "Bearer 123", "north"] {
        assert!(!printed.replace("shutdown", "").contains(secret), "{secret} in {printed}");
    }
}

#[test]
fn a_number_may_stand_in_quotes_and_a_yaml_section_may_be_empty() {
    let yaml = "pool:\n  concurrency: '8'\nredis:\nqueues:\n  q:\n    prefetch: '5'\njobs:\n  j:\n    queue: q\n    type: 7\n";
    let config = Config::parse(yaml, FileFormat::Yaml).unwrap();
    assert_eq!((config.pool.slots(), config.queues["q"].prefetch), (8, super::Prefetch::Fixed(5)));
    assert_eq!(*config.jobs["j"].types, ["7"]);
}

#[test]
fn what_could_be_misread_is_refused() {
    for (text, expected) in [
        ("pool.concurrency = 2.5", "pool.concurrency: must be a whole number"),
        ("amqp.password = 007", "leading zero"),
        ("[pool]\nconcurrency =\u{a0}2", "line 2 has a no-break space"),
        ("```toml\nnamespace = 'a'\n```", "remove line 1"),
        ("jobs:\n  j: {}", "must end in .yaml"),
        ("amqp.password = 7", "amqp.password: must be text"),
        ("locks.lease = 10", "locks.lease: \"10\" is not a duration"),
        ("locks.lease = '18446744073709551615s 1000000000ns'", "longer than ten years"),
        ("jobs.j.limit.rate = '1/.5s'", "is not a rate"),
        ("pool.concurency = 1", "did you mean `concurrency`"),
        ("amqp.url = 'amqp://user:12/34@host'", "percent-encode"),
    ] {
        let error = Config::from_toml(text).unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn yaml_that_cannot_be_parsed_is_told_its_likely_cause() {
    for (text, expected) in [
        ("[jobs.j]\nqueue = 'q'", "must end in .toml"),
        ("jobs:\n  j:\n    write: [a:${payload.a}]", "put a template in quotes"),
    ] {
        let error = Config::parse(text, FileFormat::Yaml).unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn unquoted_text_reaches_a_child_as_it_is_spelled() {
    let yaml = "pool.concurrency: 0x10\njobs:\n  env:\n    queue: q\n    type: 007\n    concurrency: 8.0\n    handler:\n      kind: exec\n      env: {PIN: &pin 041496, keys: 1.50, token: 5, ON: True}\n      command: [run, 3.10, *pin, 1e3, 0x1F, +1, 123456789012345678901234567890]";
    let toml = "jobs.env = { queue = 'q', handler = { kind = 'exec', command = ['run', 3.10, 1_000, 0o17, 1979-05-27 07:32:00Z] } }";
    let command = |config: &Config| config.jobs["env"].handler.as_ref().unwrap().command.join(" ");

    let config = Config::parse(yaml, FileFormat::Yaml).unwrap();
    assert_eq!(command(&config), "run 3.10 041496 1e3 0x1F +1 123456789012345678901234567890");
    let job = &config.jobs["env"];
    let env = job.handler.as_ref().unwrap().env.values().map(|value| value.expose());
    assert_eq!(env.collect::<Vec<_>>(), ["True", "041496", "1.50", "5"]);
    assert_eq!((&*job.types[0], job.concurrency, config.pool.slots()), ("007", Some(8), 16));
    let config = Config::from_toml(toml).unwrap();
    assert_eq!(command(&config), "run 3.10 1_000 0o17 1979-05-27 07:32:00Z");
}

#[test]
fn yaml_anchors_tags_and_documents_are_read_and_odd_keys_are_refused() {
    let yaml = "---\nnamespace: !!str 007\njobs:\n  a: &job {queue: q, type: &kind 1.10, history: !!int 3}\n  1.50: {queue: r, type: *kind}\ndefaults: *job\n...";
    let config = Config::parse(yaml, FileFormat::Yaml).unwrap();
    let job = &config.jobs["1.50"];
    assert_eq!((&*config.namespace, &*job.types[0], job.history), ("007", "1.10", 3));
    for (yaml, expected) in [
        ("namespace: a\nnamespace: b", "duplicated key in mapping at byte 13 line 2"),
        ("namespace: a\n---\nnamespace: b", "Got 2 YAML documents"),
        ("amqp: {password: {{ s3cret }}}", "a key must be text"),
        ("jobs: &a {j: *a}", "cannot contain itself"),
        ("amqp.password = 's3cret'", "must be a table of keys"),
    ] {
        let error = Config::parse(yaml, FileFormat::Yaml).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("s3cret"), "{yaml}: {error}");
    }
}

#[test]
fn an_unquoted_name_that_would_change_is_refused() {
    for (yaml, expected) in [
        ("namespace: 1.10", "namespace: 1.10 would be read as 1.1"),
        ("jobs: {j: {queue: 007}}", "jobs.j.queue: 007 would be read as 7"),
        ("jobs: {007: {queue: q}}", "jobs.7: this name"),
    ] {
        let error = Config::parse(yaml, FileFormat::Yaml).unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains("in quotes"), "{yaml}: {error}");
    }
}

#[test]
fn each_part_of_a_url_that_would_be_ignored_is_refused_and_none_is_printed() {
    let sentinel = "redis.sentinel = { name = 'm', url = 'redis://h' }";
    for (text, expected) in [
        ("redis.url = 'redis://s3cret@host'", "redis://:PASSWORD@host"),
        ("redis.url = 'redis://host?db=3'", "its data is in database 0, so remove the parameter"),
        ("redis.url = 'redis://host/2?DB=3'", "its data is in database 2"),
        ("redis.url = 'redis://host?s3cret'", "*** would be ignored"),
        ("redis.url = 'rediss://host/#s3cret'", "from # on would be ignored"),
        (
            "redis.url = 'rediss://host?ssl_ca_certs=s3cret'",
            "rediss://, and give the files in redis.tls",
        ),
        ("redis.url = ['redis://a/1', 'redis://b']", "give each the number"),
        (&format!("redis.url = ['redis://a', 'redis://b']\n{sentinel}"), "keep the first"),
        ("redis.sentinel = { name = 'm', url = 'redis://h?password=s3cret' }", "sentinel.password"),
        ("redis.sentinel = { name = 'm', url = 'redis://s3cret@h' }", "sentinel.password"),
        ("redis.sentinel = { name = 'm', url = 'redis://h/s3cret' }", "remove the path"),
        ("amqp.url = 'amqp://host/?heartbeat=5&password=s3cret'", "set amqp.password"),
        ("amqp.url = 'amqp://host/?heartbeat=5&heartbeat=9'", "heartbeat is given twice"),
        ("amqp.url = ['amqp://a', 'amqp://b?retry_delay=1']", "retry_delay would be ignored"),
        ("amqp.url = ['amqp://a/shop', 'amqp://b']", "the same vhost"),
        ("amqp.url = 'amqp://a/#s3cret'", "write a # as %23"),
        ("amqp.management_url = 'http://a/#/s3cret'", "management_url: the part from #"),
        ("amqp.management_url = 'http://:s3cret@a'", "a password with no user"),
        ("databases.d.url = 'postgres://db/a?token=s3cret'", "token would be ignored"),
        ("handlers.h = { kind = 'http', url = 'http://a/#s3cret' }", "handlers.h.url: the part"),
    ] {
        let error = Config::from_toml(text).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("s3cret"), "{text}: {error}");
    }
    let sound = "amqp.url = ['amqp://a:b@host?heartbeat=5', 'amqp://other/%2f', 'amqp://third/']
        redis = { url = 'redis://app@host/3', password = 'p' }
        handlers.h = { kind = 'http', url = 'http://a/?token=1' }";
    assert_eq!(printed(sound)["amqp"]["url"][0], "amqp://a:***@host?heartbeat=5");
    Config::from_toml("redis.url = ['redis://default@a', 'redis://b/0']").unwrap();
}

#[test]
fn a_blank_value_is_refused_where_its_default_would_be_unsafe() {
    for (yaml, key) in [
        ("namespace:", "namespace"),
        ("redis: {url: }", "redis.url"),
        ("defaults: {id: }", "defaults.id"),
        ("jobs: {j: {queue: q, write: }}", "jobs.j.write"),
        ("jobs: {j: {queue: q, database: }}", "jobs.j.database"),
        ("jobs: {j: {queue: q}}\nqueues: {q: {ordered: }}", "queues.q.ordered"),
    ] {
        let error = Config::parse(yaml, FileFormat::Yaml).unwrap_err().to_string();
        assert_eq!(error, format!("{key}: has no value; give one, or remove the key"));
    }
    let harmless = "redis:\njobs: {j: {queue: q, timeout: , handler: {kind: exec, command: [a], env: {id: }}}}";
    Config::parse(harmless, FileFormat::Yaml).unwrap();
}

#[test]
fn a_fair_by_that_cannot_name_one_tenant_for_each_message_is_refused() {
    let with_fair_by = |template| {
        Config::from_toml(&format!("jobs.j.queue = 'q'\nqueues.q.fair_by = '{template}'"))
    };
    for (template, expected) in [
        ("tenant", "all would be one tenant"),
        ("payload.tenant", "all would be one tenant"),
        ("", "queues.q.fair_by"),
        ("${payload.tenants[*]}", "cannot have a wildcard"),
    ] {
        let error = with_fair_by(template).unwrap_err().to_string();
        assert!(error.starts_with("queues.q.fair_by") && error.contains(expected), "{error}");
    }
    with_fair_by("${payload.tenant}").unwrap();
}

#[test]
fn a_misspelt_prefix_that_would_let_state_expire_too_soon_is_refused() {
    let with_expiry = |table| {
        let job = "queue = 'q', write = 'account:${payload.a}'";
        Config::from_toml(&format!("jobs.j = {{ {job}, state_expiry = {table} }}"))
    };
    let error = with_expiry("{ '' = '1h', 'acount:' = 'never' }").unwrap_err().to_string();
    assert!(error.contains("\"acount:\"") && error.contains("expire too soon"), "{error}");
    assert_eq!(with_expiry("{ '' = '1h', 'acount:' = '1m' }").unwrap().warnings().len(), 1);
}

#[test]
fn a_reload_takes_the_live_keys_and_names_the_rest() {
    let old = Config::from_toml("jobs.j = { queue = 'q', write = 'a' }").unwrap();
    let new = "locks.lease = '3s'\namqp.password = 'new'\njobs.j = { queue = 'q', write = 'b', timeout = '1s' }";
    let reloaded = old.reloaded(&Config::from_toml(new).unwrap());
    assert_eq!(reloaded.applied, ["jobs.j.timeout", "locks.lease"]);
    assert_eq!(reloaded.need_restart, ["amqp.password", "jobs.j.write"]);
    let job = &reloaded.config.jobs["j"];
    assert_eq!(
        (job.lease().as_secs(), job.timeout.as_secs(), job.write[0].to_string()),
        (3, 1, "a".to_owned())
    );

    let back = reloaded.config.reloaded(&old);
    assert_eq!(back.applied, ["jobs.j.timeout", "locks.lease"]);
    assert_eq!(back.need_restart, [""; 0]);
}

const ODD_VALUES: [&str; 16] = [
    "0",
    "-1",
    "9223372036854775807",
    "1e308",
    "nan",
    "true",
    "''",
    "'99999999999999999999y'",
    "'0/0s'",
    "'é${'",
    "[]",
    "[[1]]",
    "{}",
    "{ a = {} }",
    "'1e99GiB'",
    "1979-05-27",
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 400, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_value_panics_and_a_refusal_names_its_key(line: prop::sample::Index, value in prop::sample::select(&ODD_VALUES[..])) {
        let text = every_key();
        let settings: Vec<&str> = text.lines().filter(|line| line.contains(" = ") && !line.starts_with('#')).collect();
        let line = *line.get(&settings);
        let key = line.split(' ').next().unwrap();
        match Config::from_toml(&text.replacen(line, &format!("{key} = {value}"), 1)) {
            Ok(changed) => drop(Config::from_toml(&text).unwrap().reloaded(&changed)),
            Err(error) => prop_assert!(error.to_string().contains(key), "{key} = {value}: {error}"),
        }
    }

    #[test]
    fn no_text_panics(text in r#"([a-z.\[\]{}:=,'"&*!|>#\- \n\t0é]|jobs|pool|queues|amqp){0,40}"#) {
        for format in [FileFormat::Toml, FileFormat::Yaml] {
            if let Err(error) = Config::parse(&text, format) {
                prop_assert!(!error.to_string().is_empty());
            }
        }
    }
}

#[test]
fn the_default_pool_fits_the_largest_job_and_leaves_the_others_as_they_were() {
    let jobs = "[defaults]\nqueue = 'q'\n[jobs.a]\ntype = 'a'\n[jobs.b]\n\
                handler = { kind = 'process', command = ['x'], processes = 2, in_flight = 100 }";
    let slots = |pool: &str| {
        let config = Config::from_toml(&format!("{pool}\n{jobs}")).unwrap();
        let slots = ["a", "b"].map(|name| config.jobs[name].slots(config.pool.slots()));
        (slots, config.warnings().len())
    };
    assert_eq!(slots(""), ([64, 200], 0));
    assert_eq!(slots("pool.concurrency = 100"), ([100, 100], 1));
    assert_eq!(slots("pool.concurrency = 300"), ([300, 200], 0));
}
