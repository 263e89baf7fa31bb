//! The part of a copy's response body that has not been read yet, in either version of HTTP.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::pool::Http1Connection;
use crate::message::BoxError;

pub enum Unread {
    Http1(Http1Connection),
    Http2(Incoming),
}

impl Unread {
    pub fn is_within_chunk(&self) -> bool {
        matches!(self, Self::Http1(connection) if connection.sender.is_within_chunk())
    }
}

impl Body for Unread {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.get_mut() {
            Self::Http1(connection) => Pin::new(&mut connection.sender).poll_frame(context).map_err(Into::into),
            Self::Http2(body) => Pin::new(body).poll_frame(context).map_err(Into::into),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Http1(connection) => connection.sender.is_end_stream(),
            Self::Http2(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(connection) => connection.sender.size_hint(),
            Self::Http2(body) => body.size_hint(),
        }
    }
}
