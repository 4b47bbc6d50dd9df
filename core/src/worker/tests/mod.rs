//! Workers and their endpoints, on a provider that holds its operations for a test to end.

#![allow(unsafe_code)]

mod provider;
mod rig;
mod scheduling;
mod transfers;
