//! Tests of routing and decoding messages.

use std::io::Read;

use flate2::Compression;
use flate2::bufread::{DeflateEncoder, GzEncoder, ZlibEncoder};

use super::*;

const CONFIG: &str = r#"
    bounds.body = "1KiB"
    queues.q.type_from = ["${payload.type}", "${headers.type}"]
    jobs.pay = { queue = "q", type = ["pay", "Shop.IPay"], id = "${payload.id}", write = "a:${payload.account}" }
    jobs.refund = { queue = "q", type = "Shop.Refund, Shop" }
    jobs.rest.queue = "q""#;
const PAY: &[u8] = br#"{"type":"pay","id":1,"account":"x"}"#;

fn message(body: impl Into<Vec<u8>>, encoding: Option<&str>) -> Message {
    let mut message = Message { body: body.into(), ..Message::default() };
    message.properties.content_encoding = encoding.map(str::to_owned);
    message
}

/// Returns the job's name, followed by its write keys or the reason why it is dead.
fn outcome(message: &Message) -> String {
    let config = Config::from_toml(CONFIG).unwrap();
    let (name, decoded) = route_and_decode(&config, "q", message, 0);
    let rest =
        decoded.map_or_else(|death| death.reason.as_str().into(), |d| d.keys.write().concat());
    format!("{} {rest}", name.unwrap_or("-"))
}

fn all_of(mut encoder: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoder.read_to_end(&mut bytes).unwrap();
    bytes
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    all_of(GzEncoder::new(bytes, Compression::fast()))
}

#[test]
fn a_compressed_body_is_read_whichever_of_its_names_it_has() {
    let zlib = all_of(ZlibEncoder::new(PAY, Compression::fast()));
    let deflate = all_of(DeflateEncoder::new(PAY, Compression::fast()));
    let two_members = [gzip(&PAY[..9]), gzip(&PAY[9..])].concat();
    for body in [gzip(PAY), two_members, zlib, deflate, PAY.to_vec()] {
        for encoding in ["gzip", "GZIP", "deflate", "gzip:UTF-8", "zlib, UTF-8"] {
            let message = message(body.clone(), Some(encoding));
            assert!(is_slow(&message));
            assert_eq!(outcome(&message), "pay a:x", "{encoding}");
        }
    }
    assert!(!is_slow(&message(PAY, Some("utf-8"))));
}

#[test]
fn the_bound_holds_to_the_byte_after_inflating() {
    let padded = |size: usize| gzip(&[PAY, &vec![b' '; size - PAY.len()]].concat());
    assert_eq!(outcome(&message(padded(1024), Some("gzip"))), "pay a:x");
    assert_eq!(outcome(&message(padded(1025), Some("gzip"))), "- too_large");
}

#[test]
fn a_type_that_cannot_be_read_does_not_fall_to_the_job_without_one() {
    let cut = gzip(PAY)[..20].to_vec();
    for (body, encoding) in [
        (&PAY[..20], None),
        (b"{\"type\":\"pay\",\"note\":\"caf\xe9\"}", None),
        (br#"{"type":"pay\ud83d"}"#, None),
        (&cut, Some("gzip")),
        (b"\x28\xb5\x2f\xfd", Some("zstd")),
    ] {
        assert_eq!(outcome(&message(body, encoding)), "- template", "{body:?}");
    }
    for body in ["", "<xml/>", "{}", r#"{"type":{}}"#, r#"{"type":"other"}"#] {
        assert_eq!(outcome(&message(body, None)), "rest ", "{body}");
    }
}

#[test]
fn a_list_of_dotnet_types_is_routed_by_any_of_its_classes() {
    let version = "Version=1.0.0.0, Culture=neutral, PublicKeyToken=null";
    for (kind, expected) in [
        ("Shop.Pay, Shop;Shop.IPay, Shop".to_owned(), "pay a:x"),
        (format!("Shop.Refund, Shop, {version};Shop.IPay, Shop, {version}"), "refund "),
        ("Shop.Refund, Other".to_owned(), "rest "),
        ("Shop.List`1[[Shop.IPay, Shop]], Shop".to_owned(), "rest "),
        ("Shop.Pay;Shop.IPay".to_owned(), "pay a:x"),
        ("pay;v=2".to_owned(), "rest "),
    ] {
        let mut message = message(r#"{"id":1,"account":"x"}"#, None);
        message.headers.insert("type".to_owned(), kind.as_str().into());
        assert_eq!(outcome(&message), expected, "{kind}");
    }
}

#[test]
fn a_message_that_lacks_a_key_keeps_its_id() {
    let config = Config::from_toml(CONFIG).unwrap();
    let (_, decoded) =
        route_and_decode(&config, "q", &message(r#"{"type":"pay","id":7}"#, None), 0);
    assert_eq!(decoded.err().unwrap().id.as_deref(), Some("7"));
}
