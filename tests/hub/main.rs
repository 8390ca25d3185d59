//! Downloads from a mock of Hugging Face.

mod mock;

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use lim_imatrix::hub::{Event, Settings};
use mock::{Fault, Mock, REPO, sha256};
use tempfile::TempDir;

const SIZE: usize = 300_000;
const SINGLE: &str = "m #1-Q8_0.gguf";
const SHARDS: [&str; 2] = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
];

fn content(name: &str) -> Vec<u8> {
    name.bytes()
        .cycle()
        .zip(0..SIZE)
        .map(|(byte, at)| byte ^ (at / 251) as u8)
        .collect()
}

struct World {
    mock: Mock,
    settings: Settings,
    _folder: TempDir,
}

impl World {
    fn new() -> Self {
        let names = [SINGLE, SHARDS[0], SHARDS[1], "config.json"];
        let mock = Mock::start(names.map(|name| (name.to_owned(), content(name))).into());
        let folder = tempfile::tempdir().unwrap();
        let settings = Settings {
            endpoint: format!("http://127.0.0.1:{}", mock.port),
            token: None,
            cache: folder.path().join("hub"),
            certificates: None,
            offline: false,
            timeout: Duration::from_secs(60),
            pause: Duration::ZERO,
            request_bytes: 1 << 30,
        };
        Self {
            mock,
            settings,
            _folder: folder,
        }
    }

    fn with_faults(faults: &[Fault]) -> Self {
        let world = Self::new();
        world.mock.state().faults.extend(faults);
        world
    }

    fn fetch(&self, quant: &str) -> Result<PathBuf, String> {
        let fetched = self
            .settings
            .fetch_model(&format!("{REPO}:{quant}"), None, &mut |_| {});
        fetched.map_err(|error| format!("{error:#}"))
    }

    fn assert_fetches_single(&self) {
        assert!(fs::read(self.fetch("Q8_0").unwrap()).unwrap() == content(SINGLE));
    }

    fn assert_fails(&self, quant: &str, cause: &str) {
        let message = self.fetch(quant).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }

    fn in_cache(&self, path: &str) -> PathBuf {
        self.settings
            .cache
            .join("models--owner--model-GGUF")
            .join(path)
    }

    fn offsets(&self) -> Vec<usize> {
        self.mock.state().offsets.clone()
    }
}

#[test]
fn shards_land_in_the_usual_cache_and_are_fetched_once() {
    let world = World::new();
    let mut finished = vec![];
    let mut progress = |event: Event| {
        if let Event::Bytes { file, done, total } = event
            && done == total
        {
            finished.push(file.to_owned());
        }
    };
    let first = world
        .settings
        .fetch_model(REPO, Some(SHARDS[1]), &mut progress)
        .unwrap();
    assert_eq!(finished, SHARDS);
    let snapshot = world.in_cache("snapshots").join("a".repeat(40));
    assert_eq!(first, snapshot.join(SHARDS[0]));
    assert_eq!(
        fs::read_to_string(world.in_cache("refs/main")).unwrap(),
        "a".repeat(40)
    );
    for shard in SHARDS {
        assert!(fs::read(snapshot.join(shard)).unwrap() == content(shard));
        #[cfg(unix)]
        assert_eq!(
            snapshot.join(shard).read_link().unwrap(),
            PathBuf::from("../../../blobs").join(sha256(&content(shard)))
        );
    }
    assert_eq!(world.fetch("bf16").unwrap(), first);
    assert_eq!(world.offsets(), [0, 0]);
}

#[test]
fn small_files_need_no_checksum() {
    let world = World::new();
    let paths = world
        .settings
        .fetch_files(REPO, &[SINGLE, "config.json"], &mut |_| {})
        .unwrap();
    assert!(fs::read(&paths[1]).unwrap() == content("config.json"));
}

#[cfg(unix)]
#[test]
fn a_new_commit_fetches_only_what_changed() {
    let world = World::new();
    world.fetch("BF16").unwrap();
    world.mock.state().commit = "b".repeat(40);
    world
        .mock
        .state()
        .files
        .insert(SHARDS[1].into(), b"new".into());
    let second = world
        .fetch("BF16")
        .unwrap()
        .with_file_name("m-BF16-00002-of-00002.gguf");
    assert_eq!(fs::read(second).unwrap(), b"new");
    assert_eq!(world.offsets().len(), 3);
}

#[test]
fn a_broken_download_goes_on_where_it_stopped() {
    let world = World::with_faults(&[Fault::CloseAfter(1000); 7]);
    world.mock.state().faults.push_back(Fault::Status(503));
    world.assert_fetches_single();
    assert_eq!(
        world.offsets(),
        [0, 1000, 2000, 3000, 4000, 5000, 6000, 7000, 7000]
    );
}

#[test]
fn a_large_file_comes_in_bounded_pieces() {
    let mut world = World::with_faults(&[Fault::CloseAfter(1000)]);
    world.mock.state().largest_answer = Some(120_000);
    world.assert_fails("BF16", "400");
    world.settings.request_bytes = 120_000;
    world.assert_fetches_single();
    assert_eq!(world.offsets()[1..], [0, 1000, 121_000, 241_000]);

    let mut world = World::with_faults(&[Fault::IgnoreRange]);
    world.settings.request_bytes = 120_000;
    world.assert_fetches_single();
    assert_eq!(world.offsets(), [0]);
}

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_the_hub_says() {
    let world = World::with_faults(&[Fault::Limited("retry-after: 1")]);
    world
        .mock
        .state()
        .listing_limits
        .push_back(r#"ratelimit: "pages";r=9;t=500, "api";r=0;t=2"#);
    let (start, mut notes) = (Instant::now(), String::new());
    world
        .settings
        .fetch_model(REPO, Some(SINGLE), &mut |event| {
            notes += &format!("{event:?}")
        })
        .unwrap();
    assert!(start.elapsed() >= Duration::from_secs(3));
    assert!(
        notes.contains("waiting 2 s") && notes.contains("waiting 1 s"),
        "{notes}"
    );

    world
        .mock
        .state()
        .listing_limits
        .push_back(r#"ratelimit: "api";r=0;t=86400"#);
    world.assert_fails("BF16", "try again in 86400 s");
    // A cached copy is better than a wait.
    world
        .mock
        .state()
        .listing_limits
        .push_back(r#"ratelimit: "api";r=0;t=600"#);
    world.assert_fetches_single();
    assert!(start.elapsed() < Duration::from_secs(300));
}

#[test]
fn a_gated_repository_is_called_gated() {
    let mut world = World::new();
    world.mock.state().gate_token = Some("right");
    world.assert_fails(
        "Q8_0",
        &format!(
            "gated; ask for access at {}/{REPO}, and set HF_TOKEN",
            world.settings.endpoint
        ),
    );
    world.settings.token = Some("another".into());
    world.assert_fails("Q8_0", "check that the token is that account's");
    assert!(!world.settings.cache.exists());
    for token in [Some("right"), None] {
        world.settings.token = token.map(String::from);
        world.assert_fetches_single();
    }
}

#[test]
fn every_command_fetches_the_file_that_the_model_flag_names() {
    assert_fetches(&[]);
    assert_fetches(&["evaluate", "quant.gguf"]);
    assert_fetches(&["refine", "quant.gguf", "-o", "out.gguf"]);
}

fn assert_fetches(command: &[&str]) {
    let world = World::new();
    let home = tempfile::tempdir().unwrap();
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_lim-imatrix"))
        .args(command)
        .args(["-hf", REPO, "-m", SINGLE, "-p", "text"])
        .env_clear()
        .envs([
            ("HF_ENDPOINT", world.settings.endpoint.as_str()),
            ("HF_HOME", "~/hf"),
        ])
        .envs(["HOME", "USERPROFILE"].map(|name| (name, home.path())))
        // Windows needs it for sockets.
        .envs(std::env::var_os("SystemRoot").map(|folder| ("SystemRoot", folder)))
        .current_dir(&home)
        .output()
        .unwrap();
    // The mock's files are no models, so the run ends as soon as it has opened the right one.
    let path = home
        .path()
        .join("hf/hub/models--owner--model-GGUF/snapshots")
        .join("a".repeat(40))
        .join(SINGLE);
    let said = String::from_utf8_lossy(&output.stderr).replace('\\', "/");
    assert!(
        said.contains(&format!("cannot read {}", path.display()).replace('\\', "/")),
        "{said}"
    );
    assert!(fs::read(path).unwrap() == content(SINGLE));
}

#[test]
fn a_silent_server_is_asked_again() {
    let mut world = World::with_faults(&[Fault::StallAfter(1000)]);
    world.settings.timeout = Duration::from_secs(1);
    world.assert_fetches_single();
    assert_eq!(world.offsets().last(), Some(&1000));
}

#[test]
fn the_next_run_goes_on_after_giving_up() {
    let world = World::with_faults(&[Fault::CloseAfter(1000)]);
    world.mock.state().faults.extend([Fault::Status(500); 4]);
    world.assert_fails(
        "Q8_0",
        "500 Internal Server Error; the same command goes on",
    );
    world.assert_fetches_single();
    assert_eq!(world.offsets(), [0, 1000, 1000, 1000, 1000, 1000]);
}

#[test]
fn an_answer_from_another_offset_is_never_appended() {
    World::with_faults(&[Fault::CloseAfter(1000), Fault::IgnoreRange]).assert_fetches_single();
    let world = World::with_faults(&[Fault::CloseAfter(1000), Fault::WrongRange]);
    world.assert_fails("Q8_0", "another part of the file");
    world.assert_fetches_single();
}

#[test]
fn damaged_bytes_never_become_the_model() {
    let mut world = World::with_faults(&[Fault::FlipByte]);
    world.assert_fails("Q8_0", "does not match the file's SHA-256");
    world.settings.offline = true;
    world.assert_fails("Q8_0", "not been downloaded");

    for (len, offsets) in [(500, &[500, 0][..]), (SIZE, &[0]), (SIZE + 1, &[0])] {
        let world = World::new();
        fs::create_dir_all(world.in_cache("blobs")).unwrap();
        let partial = world.in_cache(&format!("blobs/{}.incomplete", sha256(&content(SINGLE))));
        fs::write(&partial, vec![0; len]).unwrap();
        world.assert_fetches_single();
        assert_eq!((&world.offsets()[..], partial.exists()), (offsets, false));
    }
}

#[test]
fn two_runs_share_one_download() {
    let world = World::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| world.assert_fetches_single());
        }
    });
    assert_eq!(world.offsets(), [0]);
}

#[test]
fn without_locks_no_run_writes_into_the_part_of_another() {
    let world = World::new();
    fs::create_dir_all(world.in_cache("blobs")).unwrap();
    // A file in the place of their folder leaves no way to take locks.
    fs::write(world.settings.cache.join(".locks"), "").unwrap();
    let theirs = world.in_cache(&format!("blobs/{}.incomplete", sha256(&content(SINGLE))));
    fs::write(&theirs, &content(SINGLE)[..500]).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| world.assert_fetches_single());
        }
    });
    assert!(fs::read(&theirs).unwrap() == content(SINGLE)[..500]);
    // On Windows the finished blob has moved into the snapshot.
    let blobs = fs::read_dir(world.in_cache("blobs")).unwrap();
    assert_eq!(blobs.count(), if cfg!(windows) { 1 } else { 2 });
}

#[test]
fn the_cache_serves_when_offline_or_when_the_hub_is_down() {
    let mut world = World::new();
    world.assert_fetches_single();
    world.mock.state().commit = "b".repeat(40);
    world.fetch("BF16").unwrap();

    world.mock.state().revision = Some((503, String::new()));
    let mut notes = String::new();
    let path = world
        .settings
        .fetch_model(REPO, Some(SINGLE), &mut |event| {
            notes += &format!("{event:?}")
        });
    assert!(
        path.unwrap().is_file() && notes.contains("cached copy") && notes.contains("503"),
        "{notes}"
    );
    world.assert_fails("Q2_K", "503");

    world.settings.offline = true;
    let requests = world.mock.state().requests;
    world.assert_fetches_single();
    fs::remove_file(world.fetch("BF16").unwrap().canonicalize().unwrap()).unwrap();
    world.assert_fails("BF16", "00001-of-00002.gguf is missing");
    assert_eq!(world.mock.state().requests, requests);
}

#[test]
fn the_token_goes_to_the_hub_only() {
    let mut world = World::new();
    world.mock.state().required_token = Some("right");
    world.assert_fails("Q8_0", "set HF_TOKEN");
    for (token, cause) in [
        ("wrong", "token is valid"),
        ("two\nlines", "characters that no token has"),
    ] {
        world.settings.token = Some(token.into());
        world.assert_fails("Q8_0", cause);
    }
    world.settings.token = Some("right".into());
    world.assert_fetches_single();
    assert!(!world.mock.state().storage_saw_token);
}

#[test]
fn bad_names_answers_and_settings_get_their_cause() {
    let mut world = World::new();
    for (spec, cause) in [
        ("model.gguf", "expected OWNER/NAME"),
        ("../x", "expected OWNER/NAME"),
        ("a/b/c", "expected OWNER/NAME"),
        ("a/b?c", "expected OWNER/NAME"),
        ("owner/other", "404 Not Found; check the name"),
    ] {
        let message = format!(
            "{:#}",
            world
                .settings
                .fetch_model(spec, None, &mut |_| {})
                .unwrap_err()
        );
        assert!(message.contains(cause), "{message}");
    }
    world
        .mock
        .state()
        .files
        .insert("../../../m-Q2_K.gguf".into(), vec![1]);
    world.assert_fails("Q2_K", "there is no \"Q2_K\" model; it has BF16/");
    world.mock.state().files.clear();
    world.mock.state().endless_pages = true;
    world.assert_fails("Q8_0", "does not end");
    for (body, cause) in [
        ("<html>", "not answer as Hugging Face"),
        (r#"{"sha":".."}"#, "commit"),
    ] {
        world.mock.state().revision = Some((200, body.into()));
        world.assert_fails("Q8_0", cause);
    }
    assert!(!world.settings.cache.exists());

    let empty = tempfile::NamedTempFile::new().unwrap();
    world.settings.certificates = Some(empty.path().into());
    world.settings.endpoint = format!("https://127.0.0.1:{}", world.mock.port);
    world.assert_fails("Q8_0", "holds no PEM certificate");
    world.settings.endpoint = format!("127.0.0.1:{}", world.mock.port);
    world.assert_fails("Q8_0", "HF_ENDPOINT is not an address");
}
