//! Validation, files as people save them, and the files generated from the types.
#![cfg(test)]

mod files;
mod generated;
mod reference;
mod validation;
