//! Sending several requests in one round trip.

use futures_util::FutureExt;
use futures_util::future::{Either, ready};

/// Hands a request to the driver now, by polling it once, and returns the wait for its reply.
///
/// Await replies in the order of their requests, or drop them: one that nobody reads holds up
/// those behind it.
pub(super) fn queue<F: Future>(request: F) -> impl Future<Output = F::Output> {
    let mut request = Box::pin(request);
    match request.as_mut().now_or_never() {
        Some(output) => Either::Left(ready(output)),
        None => Either::Right(request),
    }
}
