//! Downloads a model into the cache that Hugging Face's Python library also uses.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::Cache;
use hf_hub::api::sync::{ApiBuilder, ApiRepo};
use hf_hub::api::{Progress, RepoInfo};
use indicatif::ProgressBar;

use crate::{output, progress};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// What a model needs beside its weights, to run here or to load elsewhere after conversion.
const COMPANIONS: [&str; 15] = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
];

const LISTING_TIMEOUT: Duration = Duration::from_secs(30);
const RETRIES: usize = 3;

/// The folder that holds the model `name`, after fetching the files that the cache lacks.
pub fn download(name: &str) -> Result<PathBuf> {
    let home = home()?;
    let cache = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
    // hf-hub links files by paths that it derives from absolute ones.
    let cache = Cache::new(std::path::absolute(cache)?);
    let cached = cached_snapshot(&cache, name);
    if is_offline() {
        return cached.with_context(|| {
            format!("HF_HUB_OFFLINE is set, and it is not in {}", cache.path().display())
        });
    }

    let mut api = ApiBuilder::from_cache(cache.clone()).with_token(token(&home));
    if let Some(endpoint) = variable("HF_ENDPOINT") {
        api = api.with_endpoint(endpoint.trim_end_matches('/').to_owned());
    }
    let repo = api.with_retries(RETRIES).build()?.model(name.to_owned());
    match (list(&repo), cached) {
        (Ok(listing), _) => {
            let folder = hf_hub::Repo::model(name.to_owned()).folder_name();
            let snapshot = cache.path().join(folder).join("snapshots").join(&listing.sha);
            fetch_model(&repo, &listing, &snapshot)?;
            Ok(snapshot)
        }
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

fn cached_snapshot(cache: &Cache, name: &str) -> Option<PathBuf> {
    let repo = cache.model(name.to_owned());
    let weights = repo.get(WEIGHTS).or_else(|| repo.get(INDEX))?;
    Some(weights.parent()?.to_owned())
}

fn list(repo: &ApiRepo) -> Result<RepoInfo> {
    match repo.info_request().timeout(LISTING_TIMEOUT).call() {
        Ok(response) => response.into_json().context("the Hub's list of files is not valid"),
        Err(ureq::Error::Status(status @ (401 | 403 | 404), _)) => bail!(
            "the Hub has no such model, or it needs an access token in HF_TOKEN (status {status})"
        ),
        Err(error) => Err(anyhow!("cannot reach the Hub: {error}")),
    }
}

fn fetch_model(repo: &ApiRepo, listing: &RepoInfo, snapshot: &Path) -> Result<()> {
    let listed = |file: &str| listing.siblings.iter().any(|entry| entry.rfilename == file);
    ensure!(listed(WEIGHTS) || listed(INDEX), "it has neither {WEIGHTS} nor {INDEX}");
    let fetch = |file: &str| fetch_file(repo, snapshot, file);
    COMPANIONS.into_iter().filter(|file| listed(file)).try_for_each(fetch)?;
    if listed(WEIGHTS) {
        return fetch(WEIGHTS);
    }
    fetch(INDEX)?;
    shards(&snapshot.join(INDEX))?.iter().try_for_each(|shard| fetch(shard))
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let parsed: Index = bnb::checkpoint::read_json(index)?;
    let shards: BTreeSet<String> = parsed.weight_map.into_values().collect();
    for shard in &shards {
        let is_plain_name = Path::new(shard).file_name() == Some(shard.as_ref());
        ensure!(is_plain_name, "{INDEX} names the shard {shard:?}, outside the model's folder");
    }
    Ok(shards)
}

fn fetch_file(repo: &ApiRepo, snapshot: &Path, file: &str) -> Result<()> {
    let path = snapshot.join(file);
    if path.exists() {
        return Ok(());
    }
    let fetched = repo.download_with_progress(file, Bar(progress::bytes(file, 0)));
    let fetched = fetched.map_err(|error| match error {
        hf_hub::api::sync::ApiError::RequestError(error)
            if matches!(*error, ureq::Error::Status(401 | 403, _)) =>
        {
            anyhow!("{file} is restricted; accept the model's terms on the Hub and set HF_TOKEN")
        }
        error => anyhow!("{file}: {error}"),
    })?;
    ensure!(fetched == path, "the model changed on the Hub during the download; try again");
    Ok(())
}

struct Bar(ProgressBar);

impl Progress for Bar {
    fn init(&mut self, size: usize, _file: &str) {
        self.0.set_length(size as u64);
        self.0.reset();
    }

    fn update(&mut self, size: usize) {
        self.0.inc(size as u64);
    }

    fn finish(&mut self) {
        self.0.finish_and_clear();
    }
}
