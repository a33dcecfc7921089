//! Requests to the Hub.
//!
//! The `hf-hub` crate reads a file's ETag from a ranged GET, and mirrors need only send it for
//! HEAD. These are the requests that the Python library makes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use ureq::{Agent, AgentBuilder, RedirectAuthHeaders, Request, Response};

use crate::progress;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A mirror may fetch a file itself before it answers.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);
const LISTING_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LISTING_BYTES: u64 = 64 << 20;
const MAX_REDIRECTS: u32 = 5;

/// A model's newest commit and its files.
#[derive(Deserialize)]
pub struct Listing {
    pub sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Listing {
    pub fn has(&self, file: &str) -> bool {
        self.files().any(|name| name == file)
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.siblings.iter().map(|sibling| sibling.rfilename.as_str())
    }
}

/// A file on the Hub.
pub struct Remote {
    /// Names the contents, whatever the commit.
    pub etag: String,
    name: String,
    path: String,
    size: u64,
}

pub struct Client {
    following: Agent,
    direct: Agent,
    endpoint: String,
    model: String,
    token: Option<String>,
}

impl Client {
    pub fn new(endpoint: &str, model: &str, token: Option<String>) -> Self {
        let agent = |redirects| {
            AgentBuilder::new()
                .user_agent(concat!("bnb-rs/", env!("CARGO_PKG_VERSION")))
                .try_proxy_from_env(true)
                .timeout_connect(CONNECT_TIMEOUT)
                .timeout_read(SILENCE_TIMEOUT)
                .redirects(redirects)
                .redirect_auth_headers(RedirectAuthHeaders::SameHost)
                .build()
        };
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Self {
            following: agent(MAX_REDIRECTS),
            direct: agent(0),
            endpoint,
            model: model.into(),
            token,
        }
    }

    pub fn list(&self) -> Result<Listing> {
        let path = format!("/api/models/{}/revision/main", self.model);
        let response = send(self.request(&self.following, "GET", &path).timeout(LISTING_TIMEOUT))?;
        let body = io::BufReader::new(response.into_reader().take(MAX_LISTING_BYTES));
        serde_json::from_reader(body).context("the Hub's list of files is not valid")
    }

    pub fn describe(&self, commit: &str, file: &str) -> Result<Remote> {
        let path = format!("/{}/resolve/{commit}/{file}", self.model);
        let mut response = send(self.request(&self.direct, "HEAD", &path))?;
        // A redirect within the Hub leads on. One to a storage host describes the file itself.
        for _ in 0..MAX_REDIRECTS {
            let Some(path) = response.header("location").filter(|to| to.starts_with('/')) else {
                break;
            };
            response = send(self.request(&self.direct, "HEAD", path))?;
        }
        let header = |linked, plain| {
            let value = response.header(linked).or(response.header(plain));
            value.with_context(|| format!("the Hub sent no {plain}"))
        };
        let etag = header("x-linked-etag", "etag")?.trim_start_matches("W/").trim_matches('"');
        let size = header("x-linked-size", "content-length")?;
        let size = size.parse().with_context(|| format!("the Hub gives the size {size:?}"))?;
        Ok(Remote { etag: etag.into(), name: file.into(), path, size })
    }

    /// Completes `partial`. A broken transfer resumes for as long as that gains bytes.
    pub fn fetch(&self, remote: &Remote, partial: &mut File) -> Result<()> {
        let mut held = partial.metadata()?.len();
        if held > remote.size {
            partial.set_len(0)?;
            held = 0;
        }
        let bar = progress::bytes(&remote.name, remote.size);
        while held < remote.size {
            let mut request = self.request(&self.following, "GET", &remote.path);
            if held > 0 {
                request = request.set("Range", &format!("bytes={held}-"));
            }
            let response = send(request)?;
            let start = if response.status() == 206 { held } else { 0 };
            partial.set_len(start)?;
            partial.seek(SeekFrom::Start(start))?;
            bar.set_position(start);
            bar.reset_eta();
            let mut body = bar.wrap_read(response.into_reader().take(remote.size - start));
            let copied = io::copy(&mut body, partial);
            let before = std::mem::replace(&mut held, partial.metadata()?.len());
            if held <= before {
                copied?;
            }
            ensure!(held > before, "the download ends at {held} of {} bytes", remote.size);
        }
        Ok(())
    }

    fn request(&self, agent: &Agent, method: &str, path: &str) -> Request {
        let request = agent.request(method, &format!("{}{path}", self.endpoint));
        let request = request.set("Accept-Encoding", "identity");
        match &self.token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        }
    }
}

fn send(request: Request) -> Result<Response> {
    request.call().map_err(|error| match error {
        ureq::Error::Status(status @ (401 | 403 | 404), _) => anyhow!(
            "the Hub does not have it, or wants a token with access in HF_TOKEN (status {status})"
        ),
        ureq::Error::Status(status, _) => anyhow!("the Hub answers with status {status}"),
        // ureq's own message would quote the header, and with it the token.
        error if error.kind() == ureq::ErrorKind::BadHeader => {
            anyhow!("an HTTP header is malformed; check HF_TOKEN")
        }
        error => anyhow!("cannot reach the Hub: {error}"),
    })
}
