//! Downloads a model into the cache that Hugging Face's Python library also uses.

mod cache;
mod client;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use self::cache::Cache;
use self::client::{Client, Listing};
use crate::output;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The folder that holds the model `name`, after fetching the files that the cache lacks.
pub fn download(name: &str) -> Result<PathBuf> {
    let home = home()?;
    let root = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
    let cache = Cache::new(&root, name);
    let has_weights =
        |folder: &PathBuf| [WEIGHTS, INDEX].iter().any(|file| folder.join(file).exists());
    let cached = cache.main_snapshot().filter(has_weights);
    if is_offline() {
        return cached.with_context(|| {
            format!("HF_HUB_OFFLINE is set, and it is not in {}", root.display())
        });
    }

    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let client = Client::new(&endpoint, name, token(&home));
    match (client.list(), cached) {
        (Ok(listing), _) => fetch_model(&client, &cache, &listing),
        (Err(error), Some(cached)) => {
            output::note(format_args!("Using the cached {name}: {}", output::describe(&error)));
            Ok(cached)
        }
        (Err(error), None) => Err(error),
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn home() -> Result<PathBuf> {
    if let Some(home) = variable("HF_HOME") {
        return Ok(home.into());
    }
    let caches = variable("XDG_CACHE_HOME").map(PathBuf::from);
    let caches = caches.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(caches.context("there is no home folder; set HF_HOME")?.join("huggingface"))
}

fn token(home: &Path) -> Option<String> {
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

fn fetch_model(client: &Client, cache: &Cache, listing: &Listing) -> Result<PathBuf> {
    let commit = listing.sha.as_str();
    let snapshot = cache.snapshot(commit)?;
    let fetch = |file: &str| {
        if snapshot.join(file).exists() {
            return Ok(());
        }
        let fetched = client.describe(commit, file).and_then(|remote| {
            cache.add(&snapshot.join(file), &remote.etag, |partial| client.fetch(&remote, partial))
        });
        fetched.with_context(|| file.to_owned())
    };
    ensure!(listing.has(WEIGHTS) || listing.has(INDEX), "it has neither {WEIGHTS} nor {INDEX}");
    let wanted = |file: &&str| *file == "config.json" || bnb::convert::is_companion_file(file);
    listing.files().filter(wanted).try_for_each(fetch)?;
    if listing.has("config.json") && has_own_code(&snapshot.join("config.json"))? {
        let is_code = |file: &&str| file.ends_with(".py") && is_plain_name(file);
        listing.files().filter(is_code).try_for_each(fetch)?;
    }
    if listing.has(WEIGHTS) {
        fetch(WEIGHTS)?;
    } else {
        fetch(INDEX)?;
        shards(&snapshot.join(INDEX))?.iter().try_for_each(|shard| fetch(shard))?;
    }
    cache.set_main(commit)?;
    Ok(snapshot)
}

/// Whether a conversion needs the model's Python files, which it copies and never runs.
fn has_own_code(config: &Path) -> Result<bool> {
    let fields: BTreeMap<String, serde::de::IgnoredAny> = bnb::checkpoint::read_json(config)?;
    Ok(fields.contains_key("auto_map"))
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = bnb::checkpoint::read_json(index)?;
    let shards: BTreeSet<String> = index.weight_map.into_values().collect();
    for shard in &shards {
        ensure!(
            is_plain_name(shard),
            "{INDEX} names the shard {shard:?}, outside the model's folder"
        );
    }
    Ok(shards)
}

/// Whether `name`, which came from the network, stays inside the folder that it is joined to.
fn is_plain_name(name: &str) -> bool {
    Path::new(name).file_name() == Some(name.as_ref())
}
