//! Whether a session can reach Redis, and whether Redis grants keys.

use redis::aio::MultiplexedConnection;

use crate::store::error::StoreError;
use crate::store::script::reply::LockTableStatus;

#[derive(Clone)]
pub(in crate::store) enum Health {
    Connecting,
    Down(StoreError),
    /// Redis answers. `serial` tells connections apart.
    Connected {
        connection: MultiplexedConnection,
        serial: u64,
        table_status: LockTableStatus,
        /// This is set while too few of Redis's replicas confirm its writes.
        shortfall: Option<StoreError>,
    },
}

impl Health {
    pub fn is_up(&self) -> bool {
        matches!(self, Self::Connected { table_status: LockTableStatus::Open, shortfall: None, .. })
    }

    pub fn has_shortfall(&self) -> bool {
        matches!(self, Self::Connected { shortfall: Some(_), .. })
    }

    /// Returns why Redis grants nothing, or why its grants would be of no use.
    pub fn trouble(&self) -> Option<StoreError> {
        match self {
            Self::Connected { table_status, shortfall, .. } => {
                table_status.trouble().or(shortfall.clone())
            }
            _ => self.connection().err(),
        }
    }

    pub fn connection(&self) -> Result<&MultiplexedConnection, StoreError> {
        match self {
            Self::Connected { connection, .. } => Ok(connection),
            Self::Down(error) => Err(error.clone()),
            Self::Connecting => Err(StoreError::Unavailable("still connecting".to_owned())),
        }
    }

    pub fn serial(&self) -> Option<u64> {
        if let Self::Connected { serial, .. } = self { Some(*serial) } else { None }
    }
}
