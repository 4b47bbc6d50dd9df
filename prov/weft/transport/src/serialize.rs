//! Addresses and keys serialize as the text that they print and parse.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

macro_rules! as_text {
    ($type:ty) => {
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }
    };
}

as_text!(crate::Address);
#[cfg(feature = "aio")]
as_text!(crate::aio::RegionKey);
