//! Compressed bodies, as Triton's clients send them and ask for them.

use std::io::Read;

use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use flate2::Compression;
use flate2::bufread::{GzEncoder, MultiGzDecoder, ZlibDecoder, ZlibEncoder};

use crate::body;
use crate::claim::Claim;
use crate::error::ApiError;

/// Each part is claimed before it is unpacked.
const PART_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Coding {
    Gzip,
    Deflate,
}

impl Coding {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
        }
    }

    fn called(name: &HeaderValue) -> Option<Self> {
        [Self::Gzip, Self::Deflate]
            .into_iter()
            .find(|it| name.as_bytes().eq_ignore_ascii_case(it.name().as_bytes()))
    }

    pub fn of_request(headers: &HeaderMap) -> Result<Option<Self>, ApiError> {
        let message = "a body can be compressed only with gzip or deflate";
        let unknown = || ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid_body", message);
        let named = headers.get(header::CONTENT_ENCODING).filter(|it| *it != "identity");
        named.map(|it| Self::called(it).ok_or_else(unknown)).transpose()
    }

    /// Most HTTP libraries list several unasked. Tensors shrink too little to make that worth the time.
    pub fn for_response(headers: &HeaderMap) -> Option<Self> {
        Self::called(headers.get(header::ACCEPT_ENCODING)?)
    }

    /// `limit` is for what it unpacks to.
    pub fn decompress(
        self,
        packed: Vec<u8>,
        limit: usize,
        claim: &Claim,
    ) -> Result<Vec<u8>, ApiError> {
        let mut reader: Box<dyn Read> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(&packed[..])),
            Self::Deflate => Box::new(ZlibDecoder::new(&packed[..])),
        };
        let mut bytes = Vec::new();
        loop {
            claim.grow(PART_BYTES)?;
            let read = reader.by_ref().take(PART_BYTES as u64).read_to_end(&mut bytes);
            let read = read.map_err(|error| body::invalid(&error))?;
            if bytes.len() > limit {
                return Err(body::over(limit));
            } else if read < PART_BYTES {
                claim.shrink(PART_BYTES - read + packed.len());
                return Ok(bytes);
            }
        }
    }

    pub fn compress(self, bytes: &[u8]) -> Result<Vec<u8>, ApiError> {
        let mut packed = Vec::new();
        let outcome = match self {
            Self::Gzip => GzEncoder::new(bytes, Compression::fast()).read_to_end(&mut packed),
            Self::Deflate => ZlibEncoder::new(bytes, Compression::fast()).read_to_end(&mut packed),
        };
        outcome.map(|_| packed).map_err(|error| ApiError::internal(error.to_string()))
    }
}
