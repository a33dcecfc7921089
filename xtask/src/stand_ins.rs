//! Hands the stand-in drivers to tests that cargo does not run.

use anyhow::Result;
use serde_json::{Map, Value};

use crate::vendor::Filter;

/// Builds them, and prints each configuration's variables as JSON.
pub fn run(filter: &Filter) -> Result<()> {
    let mut configurations = Map::new();
    for vendor in filter.equipped()? {
        for stand_in in vendor.stand_ins()? {
            let variables = stand_in.environment.iter();
            let variables = variables.map(|(name, value)| (*name, value.to_string_lossy()));
            configurations.insert(stand_in.name, variables.collect());
        }
    }
    println!("{:#}", Value::Object(configurations));
    Ok(())
}
