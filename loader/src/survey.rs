//! The survey step: the artifact describes itself, in an image that can compute nothing. It needs
//! neither a GPU nor libtorch.

use aotload_abi::backends;

use crate::constant::constants_of;
use crate::link::{Linked, Linker};
use crate::open::Artifact;
use crate::signature::Signature;
use crate::threads::Threads;
use crate::{Constant, ErrorKind, LoadOptions, Manifest};

pub(crate) struct Description {
    pub constants: Vec<Constant>,
    pub manifest: Manifest,
    pub holds_weights: bool,
    pub is_random: bool,
    pub input_names: Vec<String>,
    pub output_names: Vec<String>,
    pub signature: Signature,
    pub call_spec: [String; 2],
}

/// # Safety
/// As for [`Linker::link`].
pub(crate) unsafe fn link(linker: &Linker) -> Result<Linked, ErrorKind> {
    // SAFETY: the caller's promise.
    unsafe { linker.link(Box::new(backends::Survey::default()), None, Threads::ONE, None, true) }
}

pub(crate) fn survey(
    linked: Linked,
    artifact: &Artifact,
    options: &LoadOptions,
) -> Result<Description, ErrorKind> {
    let survey = linked.library.survey()?;
    let is_random = |name: &str| {
        let words = ["_rand", "_uniform", "_normal_", "_exponential", "_bernoulli"];
        name.starts_with("aoti_torch_") && words.iter().any(|word| name.contains(word))
    };
    let nodes = artifact.proxy_nodes()?;
    let signature = Signature::of(&survey, artifact, options);
    let mut constants = constants_of(survey.constants);
    Ok(Description {
        manifest: Manifest::of(
            artifact,
            &mut constants,
            survey.input_names.len(),
            &signature.inputs,
        )?,
        is_random: artifact.elf.imports().any(|it| is_random(it.name))
            || nodes.is_some_and(|it| it.operators().any(|name| name == "aten::multinomial")),
        signature,
        constants,
        holds_weights: survey.holds_weights,
        input_names: survey.input_names,
        output_names: survey.output_names,
        call_spec: survey.call_spec,
    })
}
