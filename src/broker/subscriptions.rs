//! Reading a channel's subscriptions as one.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, Peekable};
use lapin::types::ShortString;

use super::acks::OpenTags;

pub(super) enum Event {
    Delivery(Box<lapin::Result<lapin::message::Delivery>>),
    Ended(ShortString),
}

impl Event {
    fn delivery_tag(&self) -> Option<u64> {
        let Self::Delivery(delivery) = self else { return None };
        delivery.as_ref().as_ref().ok().map(|delivery| delivery.delivery_tag)
    }
}

/// The current subscription, and any cancelled ones that are not yet read to their end.
#[derive(Default)]
pub(super) struct Subscriptions {
    streams: Vec<Peekable<BoxStream<'static, Event>>>,
    /// The tag of the last delivery read, and what that was when a subscription last ended.
    last_tag: u64,
    last_tag_of_ended: u64,
}

impl Subscriptions {
    pub fn add(&mut self, deliveries: lapin::Consumer) {
        let ended = stream::iter([Event::Ended(deliveries.tag())]);
        let events = deliveries.map(|delivery| Event::Delivery(delivery.into())).chain(ended);
        self.streams.push(events.boxed().peekable());
    }

    /// Whether all that the current subscription's window allows has been read, given what has been
    /// `settled`. It holds only if each subscription began after the one before it had ended.
    pub fn is_full(&self, window: u16, settled: &OpenTags) -> bool {
        let read = self.last_tag - self.last_tag_of_ended;
        let allowed = u64::from(window) + settled.settled_after(self.last_tag_of_ended);
        self.streams.len() == 1 && read >= allowed
    }

    /// Gives deliveries in the order in which the broker sent them, whichever subscription has them.
    /// Cancel safe.
    pub async fn next(&mut self) -> Event {
        poll_fn(|context| self.poll_next(context)).await
    }

    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        let (count, mut first) = (self.streams.len(), None);
        // An earlier delivery can reach one subscription just after it was looked at, so look twice.
        for index in (0..count).cycle().take(count * count.min(2)) {
            if let Poll::Ready(Some(event)) = Pin::new(&mut self.streams[index]).poll_peek(context)
            {
                let place = (event.delivery_tag(), index);
                first = Some(first.map_or(place, |first| place.min(first)));
            }
        }
        let Some((_, index)) = first else { return Poll::Pending };
        let Poll::Ready(Some(event)) = self.streams[index].poll_next_unpin(context) else {
            return Poll::Pending;
        };
        self.last_tag = event.delivery_tag().unwrap_or(self.last_tag);
        if matches!(event, Event::Ended(_)) {
            drop(self.streams.remove(index));
            self.last_tag_of_ended = self.last_tag;
        }
        Poll::Ready(event)
    }
}
