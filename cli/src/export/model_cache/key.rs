//! All that decides whether a package in the cache is the one that is asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::export::exporter::{self, Options};
use crate::export::hub::ADAPTER_CONFIG;

#[derive(Clone, Deserialize, Serialize)]
pub struct Key {
    /// A name on the hub, or a folder's whole path.
    pub model: String,
    /// The commit, or the folder's fingerprint.
    pub revision: String,
    #[serde(flatten)]
    pub options: Options,
    /// Its instruction sets.
    pub cpu: BTreeSet<String>,
    /// The exporter's version. A record with none must keep its hash, which names its folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exporter: Option<u32>,
}

impl Key {
    pub fn new(model: &str, revision: String, options: Options) -> Result<Self> {
        let (cpu, exporter) = (instruction_sets()?, Some(exporter::VERSION));
        Ok(Self { model: model.into(), revision, options, cpu, exporter })
    }

    pub fn is_outdated(&self) -> bool {
        self.exporter < Some(exporter::VERSION)
    }

    /// Whether it is for the same options and CPU.
    pub fn is_variant_of(&self, other: &Self) -> bool {
        self.options == other.options && self.cpu == other.cpu
    }

    /// The model's name without its owner or its parent folders.
    pub fn short_name(&self) -> String {
        let name = self.model.rsplit('/').next().filter(|it| !it.is_empty());
        // With room for what is added to it, a file's name has 255 bytes.
        name.unwrap_or("model").chars().take(56).collect()
    }

    pub fn folder_name(&self) -> Result<String> {
        Ok(format!("{}-{}", self.short_name(), &hash(&serde_json::to_vec(self)?)[..16]))
    }
}

fn hash(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Those that a compiler can use. The CPU's other flags change with the kernel and the microcode.
pub fn instruction_sets() -> Result<BTreeSet<String>> {
    const FAMILIES: &str = "abm adx aes amx apx avx bmi f16c fma gfni movbe pclmul pni popcnt sha sse ssse vaes vpclmul xop";
    let file = File::open("/proc/cpuinfo").context("/proc/cpuinfo cannot be read")?;
    let line =
        BufReader::new(file).lines().map_while(Result::ok).find(|it| it.starts_with("flags"));
    let line = line.context("/proc/cpuinfo lists no flags")?;
    let is_wanted = |flag: &&str| FAMILIES.split(' ').any(|family| flag.starts_with(family));
    Ok(line.split_whitespace().filter(is_wanted).map(String::from).collect())
}

/// Changes whenever a file that an export reads is written, replaced, added or removed. It goes by
/// sizes and times, since reading the weights would take as long as a cold load.
pub fn fingerprint(folder: &Path) -> Result<String> {
    let base = adapters_base(folder).map(|base| own_fingerprint(&base)).transpose()?;
    let own = own_fingerprint(folder)?;
    Ok(base.map_or_else(|| own.clone(), |base| hash((base + &own).as_bytes())[..40].into()))
}

/// The model that an adapter in the folder was trained on, if that is a folder too.
fn adapters_base(folder: &Path) -> Option<PathBuf> {
    let config: Value =
        serde_json::from_slice(&fs::read(folder.join(ADAPTER_CONFIG)).ok()?).ok()?;
    Some(PathBuf::from(config["base_model_name_or_path"].as_str()?)).filter(|it| it.is_dir())
}

fn own_fingerprint(folder: &Path) -> Result<String> {
    let unreadable = |path: &Path| format!("{} cannot be read", path.display());
    let mut names = BTreeSet::from(["additional_chat_templates/tool_use.jinja".to_owned()]);
    for entry in fs::read_dir(folder).with_context(|| unreadable(folder))? {
        let name = entry.with_context(|| unreadable(folder))?.file_name();
        names.extend(name.into_string().ok().filter(|name| is_read_by_export(name)));
    }
    names.extend(shards(folder).chain(modules(folder)));
    // A file that cannot be read is the exporter's to report.
    let state = |name: String| {
        let it = fs::metadata(folder.join(&name)).ok();
        (name, it.map(|it| (it.len(), it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec())))
    };
    Ok(hash(&serde_json::to_vec(&Vec::from_iter(names.into_iter().map(state)))?)[..40].into())
}

/// So that notes, logs and results in the folder cause no new export.
fn is_read_by_export(name: &str) -> bool {
    match name.rsplit_once('.') {
        Some((_, "safetensors" | "jinja" | "model")) => true,
        Some((stem, "json" | "txt")) => ["config", "index", "merges", "template", "token", "vocab"]
            .iter()
            .any(|word| stem.contains(word)),
        _ => false,
    }
}

/// The index may name files in other folders.
fn shards(folder: &Path) -> impl Iterator<Item = String> {
    #[derive(Default, Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let text = fs::read(folder.join("model.safetensors.index.json")).unwrap_or_default();
    serde_json::from_slice::<Index>(&text).unwrap_or_default().weight_map.into_values()
}

/// sentence-transformers keeps its pooling and its last layers in folders of their own.
fn modules(folder: &Path) -> impl Iterator<Item = String> {
    const LIST: &str = "modules.json";
    let text = aotload_text::text_file::read(&folder.join(LIST)).ok();
    let listed = text.as_deref().and_then(|it| serde_json::from_str::<Vec<Value>>(it).ok());
    let files = listed.into_iter().flatten().flat_map(|module| {
        let path = Path::new(module["path"].as_str().unwrap_or_default());
        ["config.json", "model.safetensors"].map(|it| path.join(it).display().to_string())
    });
    files.chain(text.map(|_| LIST.into()))
}
