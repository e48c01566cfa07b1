//! Reading all of a channel's subscriptions as one stream, in the order of their deliveries.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::StreamExt;
use futures_util::stream::Peekable;
use lapin::message::Delivery;

#[derive(Default)]
pub(crate) struct Subscriptions {
    streams: Vec<Peekable<lapin::Consumer>>,
    /// The tag of the last delivery that was read. Tags count from 1 without gaps.
    last_tag: u64,
    /// The index of the subscription that had the last delivery, and so is likeliest to have the next.
    last_index: usize,
}

impl Subscriptions {
    pub fn add(&mut self, deliveries: lapin::Consumer) {
        self.streams.push(deliveries.peekable());
    }

    /// Returns the subscription's number, which is right as long as no subscription has ended.
    pub fn subscription_of_last_delivery(&self) -> usize {
        self.last_index
    }

    /// Returns deliveries in the order in which the broker sent them, whichever subscription has
    /// them. `None` says that one of the subscriptions has ended. This is cancel safe.
    pub async fn next(&mut self) -> Option<lapin::Result<Delivery>> {
        poll_fn(|context| self.poll_next(context)).await
    }

    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<lapin::Result<Delivery>>> {
        let Some(index) = self.find_earliest(context) else { return Poll::Pending };
        let next = self.streams[index].poll_next_unpin(context);
        match &next {
            Poll::Ready(Some(Ok(delivery))) => {
                self.last_tag = delivery.delivery_tag;
                self.last_index = index;
            }
            Poll::Ready(None) => drop(self.streams.remove(index)),
            Poll::Ready(Some(Err(_))) | Poll::Pending => {}
        }
        next
    }

    /// The index of the subscription to read from. An error or an end comes after all deliveries.
    fn find_earliest(&mut self, context: &mut Context<'_>) -> Option<usize> {
        let count = self.streams.len();
        let mut earliest = None;
        // An earlier delivery can reach one subscription just after it was looked at, so look twice.
        for step in 0..2 * count {
            let index = (self.last_index + step) % count;
            let tag = match Pin::new(&mut self.streams[index]).poll_peek(context) {
                Poll::Ready(Some(Ok(delivery))) => delivery.delivery_tag,
                Poll::Ready(_) => u64::MAX,
                Poll::Pending if step + 1 == count && earliest.is_none() => return None,
                Poll::Pending => continue,
            };
            if tag == self.last_tag + 1 {
                return Some(index);
            }
            earliest = Some(earliest.map_or((tag, index), |other| (tag, index).min(other)));
        }
        earliest.map(|(_, index)| index)
    }
}
