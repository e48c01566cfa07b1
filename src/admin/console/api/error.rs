//! The API's error response, and the conversion of other errors into it.

use axum::Json;
use axum::extract::Query;
use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::{Error, ErrorKind};

pub(super) type ApiResult<T = Value> = Result<Json<T>, ApiError>;

// Routes take their input as a `Result`, so that `?` turns a rejection into an error of our format.
pub(super) type QueryInput<T> = Result<Query<T>, QueryRejection>;
pub(super) type JsonInput<T> = Result<Json<T>, JsonRejection>;

/// An HTTP status and a message, which is sent as `{"error": …}`.
pub(in crate::admin::console) struct ApiError(StatusCode, String);

impl ApiError {
    pub fn new(status: StatusCode, error: impl ToString) -> Self {
        Self(status, error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Invalid => Self::new(StatusCode::BAD_REQUEST, error),
            ErrorKind::Unavailable => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}

impl From<JsonRejection> for ApiError {
    fn from(rejection: JsonRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}
