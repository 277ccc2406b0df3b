//! `/metrics`: what the server holds at the moment, and what it has counted.

use std::sync::atomic::Ordering::Relaxed;

use aotload::MemoryUse;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::error::ApiError;
use crate::metrics::{Labels, registered};
use crate::models::Occupancy;
use crate::worker::WorkerHandle;
use crate::{Server, lock};

pub async fn render(server: &Server) -> Result<String, ApiError> {
    let Server { models, request_memory: bodies, .. } = server;
    let is_healthy = models.check_health().await.is_ok();
    let Occupancy { loaded, waiting, allotted } = models.occupancy();
    let total =
        |part: &dyn Fn(&WorkerHandle) -> u64| loaded.iter().map(|it| part(&it.worker)).sum::<u64>();
    let (process, mut registry) = (MemoryUse::now(), Registry::with_prefix("aotload"));
    let mut gauge = |name, help, label: Option<&'static str>, values: &[(&str, u64)]| {
        let family: Family<Labels, Gauge> =
            registered(&mut registry, name, help, Family::default());
        for &(value, number) in values {
            let labels = Vec::from_iter(label.map(|label| (label, value.into())));
            family.get_or_create(&labels).set(number.try_into().unwrap_or(i64::MAX));
        }
    };

    gauge("healthy", "Whether a model can run", None, &[("", is_healthy.into())]);
    let running = ("running", total(&|it| it.counts().0 as u64));
    let waiting = ("waiting", total(&|it| it.counts().1 as u64) + waiting as u64);
    gauge("requests", "Requests for the models", Some("state"), &[running, waiting]);
    let copies = |model| loaded.iter().filter(|it| it.need.model == model).count() as u64;
    let copies = Vec::from_iter((0..).zip(&models.entries).map(|(at, it)| (it.name(), copies(at))));
    gauge("model_loaded", "How many copies of the model are loaded", Some("model"), &copies);

    let weights = [(0, "mapped"), (1, "device"), (2, "offloaded")]
        .map(|(at, place)| (place, total(&|it| weight_bytes(it)[at])));
    gauge("weight_bytes", "Weights and the KV cache", Some("place"), &weights);
    let held = ("held", total(&|it| lock(&it.working).held_bytes));
    let peak = ("peak", total(&|it| lock(&it.working).peak_bytes));
    gauge("working_bytes", "The tensors of the models' calls", Some("kind"), &[held, peak]);
    gauge("device_bytes", "All that is allocated on the GPU", None, &[("", process.device_bytes)]);
    let host = [
        ("resident", process.host_bytes),
        ("resident_peak", process.peak_host_bytes),
        ("private", process.host_private_bytes),
    ];
    gauge("host_bytes", "The process's memory", Some("kind"), &host);
    let mut budgets = vec![("host", models.budget.capacity.host), ("bodies", bodies.capacity)];
    budgets.extend(models.settings.device_memory.map(|bytes| ("device", bytes)));
    gauge("budget_bytes", "What there is to allot", Some("place"), &budgets);
    let taken = [
        ("host", allotted.host),
        ("bodies", bodies.taken.load(Relaxed)),
        ("device", allotted.device),
    ];
    gauge("allotted_bytes", "What models and requests have of it", Some("place"), &taken);

    let mut page = String::new();
    let written =
        [&registry, &models.metrics.registry].into_iter().try_for_each(|it| encode(&mut page, it));
    written.map(|()| page).map_err(|_| ApiError::panicked())
}

/// With the KV cache: mapped, on the GPU, and offloaded from there.
fn weight_bytes(WorkerHandle { report, kv_bytes, .. }: &WorkerHandle) -> [u64; 3] {
    match &report.gpu {
        Some(gpu) => [0, gpu.resident_bytes + kv_bytes, gpu.offloaded_bytes],
        None => [report.weight_bytes + kv_bytes, 0, 0],
    }
}
