//! A frame filter between `lapin` and its socket, which sees every frame in both directions.
//!
//! `lapin` ends its connection over a message that it cannot parse, before we see the message. The
//! frame filter gives it empty properties instead and keeps the bytes for us, and it puts the bytes back
//! into a copy that we publish. This costs a second pass over each frame, so a consumer uses a
//! frame filter only once it has to.
//!
//! `lapin` also reads all that the broker sends, however little of it we take. The frame filter can stop
//! reading, which leaves the rest of a window in the broker.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use lapin::protocol::basic::parse_properties;
use lapin::protocol::constants::{
    FRAME_BODY, FRAME_END, FRAME_HEADER, FRAME_HEARTBEAT, FRAME_METHOD,
};
use lapin::protocol::{AMQPClass, connection, parse_class};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter, split};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::sync::CancellationToken;

use crate::broker::message::unreadable::{OriginalParts, UnparsedParts};
use crate::broker::message::values;

const HEARTBEAT: [u8; 8] = [FRAME_HEARTBEAT, 0, 0, 0, 0, 0, 0, FRAME_END];
const HEARTBEAT_PERIOD: Duration = Duration::from_millis(400);
/// A frame's type, channel and length come before its payload, and `FRAME_END` after it.
const PAYLOAD_START: usize = 7;
/// The class, a weight and the body's size come before the properties.
const PROPERTIES_START: usize = 12;
const NO_PROPERTIES: [u8; 2] = [0, 0];
/// A method's payload begins with its class and its number.
const CONNECTION_START: [u8; 4] = [0, 10, 0, 10];
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
const BASIC_GET_OK: [u8; 4] = [0, 60, 0, 71];

#[derive(Default)]
pub(crate) struct FrameFilter {
    /// The broker's version, from its greeting, which `lapin` does not expose.
    pub version: OnceLock<String>,
    /// The largest frame that `lapin` accepts, once it is connected.
    pub frame_max: AtomicU32,
    /// The parts that were withheld from `lapin`, by channel and delivery tag.
    unparsed: Mutex<HashMap<(u16, u64), UnparsedParts>>,
    /// The parts to put back into the next message that is published on each channel.
    to_restore: Mutex<HashMap<u16, OriginalParts>>,
    read_ahead: watch::Sender<ReadAhead>,
    disconnected: CancellationToken,
}

/// Counts the bytes of the bodies that `lapin` has been given, and that no consumer has read yet.
#[derive(Default)]
struct ReadAhead {
    bytes: usize,
    limit: Option<usize>,
}

impl ReadAhead {
    fn is_full(&self) -> bool {
        self.limit.is_some_and(|limit| self.bytes > limit)
    }
}

impl FrameFilter {
    /// Passes frames on until either side closes, and returns the socket for `lapin`. That is half of a Unix
    /// socket pair: `lapin` takes only a `TcpStream`, but uses nothing of it that a socket pair
    /// lacks.
    pub fn start(
        self: &Arc<Self>,
        broker: impl AsyncRead + AsyncWrite + Send + 'static,
    ) -> io::Result<TcpStream> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        theirs.set_nonblocking(true)?;
        let (mut from_client, to_client) = tokio::net::UnixStream::from_std(ours)?.into_split();
        let (from_broker, mut to_broker) = split(broker);
        let frame_filter = self.clone();
        tokio::spawn(async move {
            // For each channel, this has the tag of the delivery whose properties come next.
            let mut tags = HashMap::new();
            let edit_inward = |kind, channel, payload: &mut Vec<u8>| match kind {
                FRAME_METHOD => {
                    if let Some(tag) = frame_filter.read_method(channel, payload) {
                        tags.insert(channel, tag);
                    }
                }
                FRAME_HEADER => {
                    frame_filter.withhold_unreadable(channel, tags.remove(&channel), payload)
                }
                _ => {}
            };
            let inward =
                pass_frames(from_broker, to_client, Some(&frame_filter.read_ahead), edit_inward);
            let outward = async {
                let mut protocol_header = [0; 8];
                from_client.read_exact(&mut protocol_header).await?;
                to_broker.write_all(&protocol_header).await?;
                to_broker.flush().await?;
                pass_frames(from_client, to_broker, None, |kind, channel, payload| {
                    if kind == FRAME_HEADER {
                        frame_filter.restore(channel, payload);
                    }
                })
                .await
            };
            // `lapin` reports the end of the connection, whatever its cause.
            tokio::select! {
                _ = inward => {}
                _ = outward => {}
                () = frame_filter.disconnected.cancelled() => {}
            }
        });
        TcpStream::from_std(OwnedFd::from(theirs).into())
    }

    /// From now on no further message is read while consumers have more than this many bytes yet to read.
    /// Consumers must keep such a pause short: it also holds up the broker's answers to requests, and RabbitMQ
    /// drops a connection that reads nothing for 30 s.
    pub fn limit_read_ahead(&self, bytes: usize) {
        self.read_ahead.send_modify(|ahead| ahead.limit = Some(bytes));
    }

    /// Notes that a consumer has read a body of this size.
    pub fn note_read(&self, bytes: usize) {
        self.read_ahead.send_if_modified(|ahead| {
            let was_full = ahead.is_full();
            ahead.bytes = ahead.bytes.saturating_sub(bytes);
            was_full
        });
    }

    /// Closes the socket, and discards whatever the broker has yet to send.
    pub fn disconnect(&self) {
        self.disconnected.cancel();
    }

    pub fn take_unparsed(&self, channel: u16, tag: u64) -> Option<UnparsedParts> {
        self.unparsed.lock().remove(&(channel, tag))
    }

    pub fn restore_in_next(&self, channel: u16, originals: OriginalParts) {
        self.to_restore.lock().insert(channel, originals);
    }

    /// Notes the broker's version from its greeting, and masks the names in a delivery that are not
    /// UTF-8. Returns the delivery tag, if the method brings a delivery.
    fn read_method(&self, channel: u16, method: &mut [u8]) -> Option<u64> {
        let tag_start = match *method.first_chunk()? {
            // The class and number take 4 bytes. `basic.deliver` then has the consumer tag, after its length byte.
            BASIC_DELIVER => 5 + usize::from(*method.get(4)?),
            BASIC_GET_OK => 4,
            CONNECTION_START => {
                let _ = self.version.set(version_in(method)?);
                return None;
            }
            _ => return None,
        };
        let (tag, rest) = method.get_mut(tag_start..)?.split_first_chunk_mut()?;
        let tag = u64::from_be_bytes(*tag);
        // The flag `redelivered`, the exchange and the routing key follow.
        let (exchange, rest) = split_short(rest.get_mut(1..)?)?;
        let (routing_key, _) = split_short(rest)?;
        if str::from_utf8(exchange).is_err() {
            exchange.fill(b'?');
        }
        if str::from_utf8(routing_key).is_err() {
            let unparsed =
                UnparsedParts { properties: None, routing_key: Some(routing_key.to_vec()) };
            self.unparsed.lock().insert((channel, tag), unparsed);
            routing_key.fill(b'?');
        }
        Some(tag)
    }

    /// Removes properties that `lapin` cannot parse, or that exceed `frame_max`, from a header frame, and keeps
    /// them under `tag`. There is no `tag` for a message of ours that the broker returns.
    fn withhold_unreadable(&self, channel: u16, tag: Option<u64>, header: &mut Vec<u8>) {
        let fits = PAYLOAD_START + header.len() < self.frame_max.load(Ordering::Relaxed) as usize;
        if header
            .get(PROPERTIES_START..)
            .is_none_or(|properties| fits && parse_properties(properties).is_ok())
        {
            return;
        }
        let properties = header.split_off(PROPERTIES_START);
        header.extend(NO_PROPERTIES);
        if let Some(tag) = tag {
            self.unparsed.lock().entry((channel, tag)).or_default().properties = Some(properties);
        }
    }

    fn restore(&self, channel: u16, header: &mut Vec<u8>) {
        if let Some(originals) = self.to_restore.lock().remove(&channel)
            && let Some(restored) =
                header.get(PROPERTIES_START..).and_then(|copy| originals.restore(copy))
        {
            header.truncate(PROPERTIES_START);
            header.extend(restored);
        }
    }
}

/// Splits off an AMQP short string, which is a length byte and that many bytes.
fn split_short(bytes: &mut [u8]) -> Option<(&mut [u8], &mut [u8])> {
    let (length, rest) = bytes.split_first_mut()?;
    rest.split_at_mut_checked((*length).into())
}

fn version_in(greeting: &[u8]) -> Option<String> {
    let (_, AMQPClass::Connection(connection::AMQPMethod::Start(start))) =
        parse_class(greeting).ok()?
    else {
        return None;
    };
    values::to_json(start.server_properties.inner().get("version")?).as_str().map(str::to_owned)
}

/// Copies frames from `source` to `sink`. `edit` sees each frame's type, channel and payload first.
async fn pass_frames(
    source: impl AsyncRead + Unpin,
    sink: impl AsyncWrite + Unpin,
    read_ahead: Option<&watch::Sender<ReadAhead>>,
    mut edit: impl FnMut(u8, u16, &mut Vec<u8>),
) -> io::Result<()> {
    let mut frames = LengthDelimitedCodec::builder()
        // The length follows the type's one byte and the channel's two. Each frame is yielded whole.
        .length_field_offset(3)
        .length_adjustment(PAYLOAD_START as isize + 1)
        .num_skip(0)
        .new_read(source);
    let mut sink = BufWriter::new(sink);
    while let Some(frame) = frames.next().await.transpose()? {
        let mut payload = frame[PAYLOAD_START..frame.len() - 1].to_vec();
        match (frame[0], read_ahead) {
            // Pause only before a method, which begins a message, so that every counted body is
            // whole and can be read.
            (FRAME_METHOD, Some(read_ahead)) if read_ahead.borrow().is_full() => {
                sink.flush().await?;
                let mut changes = read_ahead.subscribe();
                // The broker's heartbeats wait behind this frame, and `lapin` would give up without any.
                while timeout(HEARTBEAT_PERIOD, changes.wait_for(|ahead| !ahead.is_full()))
                    .await
                    .is_err()
                {
                    sink.write_all(&HEARTBEAT).await?;
                    sink.flush().await?;
                }
            }
            // More unread bytes cannot end a pause, so `false` wakes nobody.
            (FRAME_BODY, Some(read_ahead)) => drop(read_ahead.send_if_modified(|ahead| {
                ahead.bytes = ahead.bytes.saturating_add(payload.len());
                false
            })),
            _ => {}
        }
        edit(frame[0], u16::from_be_bytes([frame[1], frame[2]]), &mut payload);
        let length = (payload.len() as u32).to_be_bytes();
        sink.write_all(&[&frame[..3], &length, &payload, &[FRAME_END]].concat()).await?;
        if frames.read_buffer().is_empty() {
            sink.flush().await?;
        }
    }
    Ok(())
}
