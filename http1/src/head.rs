//! Reads a response's head, and what it says about the body (RFC 9112, section 6.3).

use std::mem::MaybeUninit;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};

use crate::{Error, body::Framing};

const MAX_FIELDS: usize = 100;
const MAX_SECTION_BYTES: usize = 400 << 10;

/// Finds the blank line that ends a head or the trailers. It looks at each byte once, however they arrive.
#[derive(Default)]
pub struct Section {
    line_start: usize,
    scanned: usize,
}

impl Section {
    /// `None` until all of it is in `unread`.
    pub fn take(&mut self, unread: &mut BytesMut) -> Result<Option<Bytes>, Error> {
        let within_limit = &unread[..unread.len().min(MAX_SECTION_BYTES)];
        for offset in memchr::memchr_iter(b'\n', &within_limit[self.scanned..]) {
            let end = self.scanned + offset + 1;
            if matches!(&unread[self.line_start..end], b"\n" | b"\r\n") {
                *self = Self::default();
                return Ok(Some(unread.split_to(end).freeze()));
            }
            self.line_start = end;
        }
        self.scanned = within_limit.len();
        if self.scanned == MAX_SECTION_BYTES {
            return Err(Error::Malformed("over 400 KiB of headers"));
        }
        Ok(None)
    }
}

pub struct Head {
    pub response: Response<()>,
    pub framing: Framing,
    /// Whether another request may follow the body.
    pub keeps_alive: bool,
}

impl Head {
    /// `None` for a blank line and for an interim response, after which the real one follows.
    pub fn parse(section: &Bytes, is_head_request: bool) -> Result<Option<Self>, Error> {
        let mut fields = [const { MaybeUninit::uninit() }; MAX_FIELDS];
        let mut parsed = httparse::Response::new(&mut []);
        let progress = httparse::ParserConfig::default()
            .parse_response_with_uninit_headers(&mut parsed, section, &mut fields)
            .map_err(malformed)?;
        if progress.is_partial() {
            return Ok(None);
        }
        let status = parsed.code.and_then(|code| StatusCode::from_u16(code).ok());
        let status = status.ok_or(Error::Malformed("a status that is not valid"))?;
        let is_upgrade = status == StatusCode::SWITCHING_PROTOCOLS;
        if status.is_informational() && !is_upgrade {
            return Ok(None);
        }

        let mut headers = header_map(section, parsed.headers)?;
        let is_http_11 = parsed.version == Some(1);
        let has_no_body = matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        let framing = if is_head_request || is_upgrade || has_no_body {
            Framing::Ended
        } else {
            framing(&mut headers, is_http_11)?
        };
        let keeps_alive = !is_upgrade
            && !matches!(framing, Framing::UntilClose)
            && !has_connection_option(&headers, "close")
            && (is_http_11 || has_connection_option(&headers, "keep-alive"));
        let mut response = Response::new(());
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(Some(Self {
            response,
            framing,
            keeps_alive,
        }))
    }
}

pub fn parse_trailers(section: &Bytes) -> Result<HeaderMap, Error> {
    let mut fields = [httparse::EMPTY_HEADER; MAX_FIELDS];
    match httparse::parse_headers(section, &mut fields).map_err(malformed)? {
        httparse::Status::Complete((_, fields)) => header_map(section, fields),
        httparse::Status::Partial => Err(Error::Malformed("trailers that are not valid")),
    }
}

/// Digits only, where `str::parse` would take a sign too.
pub fn parse_length(text: &[u8]) -> Option<u64> {
    let add_digit = |length: u64, byte: &u8| {
        let digit = char::from(*byte).to_digit(10)?;
        length.checked_mul(10)?.checked_add(digit.into())
    };
    text.first()?;
    text.iter().try_fold(0, add_digit)
}

fn malformed(cause: httparse::Error) -> Error {
    Error::Malformed(match cause {
        httparse::Error::TooManyHeaders => "over 100 headers",
        _ => "a status line or a header that is not valid",
    })
}

/// The values share the memory of `section`. There is room for the headers that a proxy adds.
fn header_map(section: &Bytes, fields: &[httparse::Header<'_>]) -> Result<HeaderMap, Error> {
    let mut headers = HeaderMap::with_capacity(fields.len() + 2);
    for field in fields {
        let name = HeaderName::from_bytes(field.name.as_bytes()).ok();
        let value = HeaderValue::from_maybe_shared(section.slice_ref(field.value)).ok();
        let (name, value) = name.zip(value).ok_or(Error::Malformed("a header that is not valid"))?;
        headers.append(name, value);
    }
    Ok(headers)
}

/// The items of a field that is a list, over all of its lines.
fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}

fn has_connection_option(headers: &HeaderMap, option: &str) -> bool {
    items(headers, header::CONNECTION).any(|item| item.eq_ignore_ascii_case(option.as_bytes()))
}

/// Leaves at most one `Content-Length`, and only if it is the body's, so that the next hop reads the same body.
fn framing(headers: &mut HeaderMap, is_http_11: bool) -> Result<Framing, Error> {
    if headers.contains_key(header::TRANSFER_ENCODING) {
        if !is_http_11 {
            return Err(Error::Malformed("a transfer coding in HTTP/1.0"));
        }
        // No request asks for another, and the client could not be told of it.
        let is_chunked = |coding: &[u8]| coding.eq_ignore_ascii_case(b"chunked");
        if !items(headers, header::TRANSFER_ENCODING).map(is_chunked).eq([true]) {
            return Err(Error::Malformed("a transfer coding other than chunked"));
        }
        headers.remove(header::CONTENT_LENGTH);
        return Ok(Framing::ChunkSize);
    }
    let mut length = None;
    let mut is_repeated = false;
    for item in items(headers, header::CONTENT_LENGTH) {
        let stated = parse_length(item).ok_or(Error::Malformed("a Content-Length that is not a number"))?;
        is_repeated = length.is_some();
        if *length.get_or_insert(stated) != stated {
            return Err(Error::Malformed("two different lengths"));
        }
    }
    let Some(length) = length else {
        return Ok(Framing::UntilClose);
    };
    if is_repeated {
        headers.insert(header::CONTENT_LENGTH, length.into());
    }
    Ok(Framing::counted(length))
}
