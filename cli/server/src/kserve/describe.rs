//! What a client can ask about a model: its tensors, its configuration and its statistics.

use std::sync::Arc;

use aotload::{DType, Input, Tensor};
use axum::extract::Path;
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::{Shared, Target, infer, signature_of};
use crate::claim::Claim;
use crate::error::ApiError;
use crate::kind::Kind;
use crate::models::{ModelRequest, Revision};
use crate::signature::{Port, Signature, datatypes, with_any_size};
use crate::triton_config::Config;
use crate::{Server, lock};

const PLATFORM: &str = "torch_aoti";

struct Described {
    name: String,
    dtype: DType,
    shape: Vec<i64>,
}

impl Described {
    fn datatype(&self) -> String {
        datatypes::name_of(self.dtype).map_or_else(|_| self.dtype.to_string(), String::from)
    }
}

/// The inputs and the outputs, as far as they are known.
async fn tensors(
    server: &Server,
    (model, target): (usize, &Target),
    claim: &Arc<Claim>,
) -> Result<(Arc<Revision>, [Option<Vec<Described>>; 2]), ApiError> {
    let wanted = ModelRequest { kind: Some(Kind::Tensors), ..ModelRequest::default() };
    let revision = Arc::clone(server.models.lease(model, wanted).await?.revision());
    target.check_version(&revision)?;
    let signature = signature_of(&revision, &target.name)?;
    let (input_side, output_side) = (signature.input_side([]), signature.output_side());
    let listed = |ports: &[Port]| {
        let described = |it: &Port| Described {
            name: it.name.clone(),
            dtype: it.dtype,
            shape: it.shape.clone(),
        };
        (!ports.is_empty()).then(|| ports.iter().map(described).collect())
    };
    let input = |(name, it): (String, &Input)| {
        let sizes = it.shape().iter().map(|it| (it.start() == it.end()).then_some(*it.start()));
        Described { name, dtype: it.dtype(), shape: with_any_size(&Vec::from_iter(sizes)) }
    };
    let knows_inputs = signature.inputs.len() == signature.call.input_keys.len();
    let inputs =
        knows_inputs.then(|| input_side.names().zip(&signature.inputs).map(input).collect());
    // An artifact does not tell its outputs' types, so the model is tried on zeros.
    if knows_inputs && revision.outputs.get().is_none() {
        let trial = async || drop(infer::call(server, model, target, true, claim, zeros).await);
        revision.trial.get_or_init(trial).await;
    }
    let output = |&(at, dtype, rank): &(usize, DType, usize)| {
        let sizes = Some(&signature.call.output_sizes[at]).filter(|it| it.len() == rank);
        Described {
            name: output_side.name(at),
            dtype,
            shape: sizes.map_or(vec![-1; rank], |it| with_any_size(it)),
        }
    };
    let outputs = revision.outputs.get().map(|all| all.iter().map(output).collect());
    Ok((revision, [listed(input_side.ports).or(inputs), listed(output_side.ports).or(outputs)]))
}

/// The smallest inputs that the model takes, and that are not empty.
fn zeros(signature: &Signature) -> Result<Vec<Tensor>, String> {
    let zeros = |input: &Input| {
        let shape =
            Vec::from_iter(input.shape().iter().map(|it| *it.start().max(&1).min(it.end())));
        Tensor::zeros(input.dtype(), &shape).map_err(|error| error.to_string())
    };
    signature.inputs.iter().map(zeros).collect()
}

pub async fn metadata(
    server: Shared,
    Path(target): Path<Target>,
    Extension(claim): Extension<Arc<Claim>>,
) -> Result<Json<Value>, ApiError> {
    let model = server.models.find(&target.name)?;
    let (revision, sides) = tensors(&server, (model, &target), &claim).await?;
    let name = server.models.entries[model].name();
    let mut fields = json!({"name": name, "versions": [revision.version()], "platform": PLATFORM});
    for (key, side) in ["inputs", "outputs"].into_iter().zip(sides) {
        let tensor =
            |it: &Described| json!({"name": it.name, "datatype": it.datatype(), "shape": it.shape});
        side.inspect(|all| fields[key] = all.iter().map(tensor).collect());
    }
    Ok(Json(fields))
}

/// What the file leaves out is filled in from the artifact.
pub async fn config(
    server: Shared,
    Path(target): Path<Target>,
    Extension(claim): Extension<Arc<Claim>>,
) -> Result<Json<Value>, ApiError> {
    let model = server.models.find(&target.name)?;
    let (revision, sides) = tensors(&server, (model, &target), &claim).await?;
    let config = &revision.profile()?.config;
    let mut fields = match &config.whole {
        Value::Null => Config::parse("").map_err(ApiError::internal)?.whole,
        whole => whole.clone(),
    };
    let name = server.models.entries[model].name();
    (fields["name"], fields["platform"], fields["backend"]) =
        (name.into(), PLATFORM.into(), "pytorch".into());
    for (key, side) in ["input", "output"].into_iter().zip(sides) {
        let port = |it: &Described| {
            let dims = it.shape.get(usize::from(config.max_batch_size > 0)..).unwrap_or_default();
            json!({"name": it.name, "data_type": format!("TYPE_{}", it.datatype()), "format": "FORMAT_NONE", "dims": dims})
        };
        if fields[key] == json!([]) {
            fields[key] = side.iter().flatten().map(port).collect();
        }
    }
    Ok(Json(fields))
}

/// Of one model, or of all that are called on tensors.
pub async fn stats(server: Shared, target: Option<Target>) -> Result<Json<Value>, ApiError> {
    let (models, mut listed) = (&server.models, Vec::new());
    let chosen = target.as_ref().map(|it| models.find(&it.name)).transpose()?;
    for model in chosen.map_or(0..models.entries.len(), |it| it..it + 1) {
        let (name, revision) = (models.entries[model].name(), models.revision(model).await?);
        target.iter().try_for_each(|it| it.check_version(&revision))?;
        match signature_of(&revision, name) {
            Ok(_) => listed
                .push(lock(&models.metrics.models[model].stats).to_json(name, revision.version())),
            Err(error) if chosen.is_some() => return Err(error),
            Err(_) => {}
        }
    }
    Ok(Json(json!({"model_stats": listed})))
}
