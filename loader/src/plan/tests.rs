use aotload_abi::ConstantRecord;

use super::*;
use crate::DType;
use crate::Device;
use crate::constant::constants_of;

const KIB: u64 = 1024;

/// 232 KiB in all, of which 200 can move.
fn model(on_gpu: bool, head_rows: usize) -> Vec<Constant> {
    let constants = [
        ("layers.0.up.weight", 40, true),
        ("tok_embeddings.weight", 64, true),
        ("layers.0.k_cache", 32, false),
        ("layers.0.down.weight", 24, false),
        ("norm.scale", 8, true),
        ("output.weight", head_rows, true),
    ];
    let record = |(name, rows, is_parameter): (&str, usize, bool)| ConstantRecord {
        name: name.into(),
        bytes: 0..rows * 1024,
        is_parameter,
        ..ConstantRecord::new(DType::U8, &[rows, 1024], &[1024, 1], on_gpu)
    };
    constants_of(constants.map(record).into())
}

fn gpu(free: u64, budget: Option<u64>, may_offload: bool) -> Room {
    let (device, reserve, budget) = (Device::Cuda(0), Some(10 * KIB), budget.map(|it| it * KIB));
    let (free, total, ring) = (free * KIB, 1000 * KIB, 16 * KIB);
    Room {
        host: None,
        gpu: Some(GpuRoom { device, free, total, budget, reserve, may_offload, ring }),
    }
}

fn offloaded(constants: &[Constant], free: u64) -> Vec<&str> {
    let plan = plan(constants, &gpu(free, None, true)).ok().unwrap();
    assert!(plan.memory.resident_bytes + plan.memory.reserve_bytes <= free * KIB);
    let is_offloaded = |home: &Home| matches!(home, Home::Offloaded(_));
    let pairs = constants.iter().zip(plan.homes.values());
    pairs.filter(|(_, home)| is_offloaded(home)).map(|(constant, _)| constant.name()).collect()
}

fn shortfall(room: &Room) -> Shortfall {
    match plan(&model(true, 64), room) {
        Err(ErrorKind::DoesNotFit(shortfall)) => shortfall,
        _ => panic!("it was not refused"),
    }
}

#[test]
fn the_weights_and_the_reserve_must_fit_in_what_is_free_and_in_the_budget() {
    assert!(plan(&model(true, 64), &gpu(242, Some(242), false)).is_ok());
    let (card, budget) =
        (shortfall(&gpu(241, Some(500), false)), shortfall(&gpu(500, Some(240), false)));
    assert_eq!((card.missing_bytes, card.budget_bytes), (KIB, None));
    assert_eq!((budget.missing_bytes, budget.budget_bytes), (2 * KIB, Some(240 * KIB)));
}

#[test]
fn the_embedding_table_goes_first_and_then_no_more_than_is_needed() {
    let (constants, table) = (model(true, 64), "tok_embeddings.weight");
    assert_eq!(offloaded(&constants, 242), [""; 0]);
    assert_eq!(offloaded(&constants, 241), [table]);
    assert_eq!(offloaded(&constants, 242 - 64 - 9), [table, "layers.0.down.weight"]);
    assert_eq!(offloaded(&constants, 242 - 128 - 1), [table, "norm.scale", "output.weight"]);
}

#[test]
fn a_table_that_also_gives_the_logits_is_read_whole_and_does_not_go_first() {
    assert_eq!(offloaded(&model(true, 0), 177), ["norm.scale"]);
}

#[test]
fn buffers_stay_on_the_device_even_if_it_then_does_not_fit() {
    assert_eq!(offloaded(&model(true, 64), 42).len(), 5);
    let refusal = shortfall(&gpu(41, None, true));
    assert_eq!((refusal.missing_bytes, refusal.movable_bytes), (201 * KIB, 200 * KIB));
}

#[test]
fn what_is_offloaded_and_the_ring_must_fit_in_host_memory() {
    let with_host =
        |host| plan(&model(true, 64), &Room { host: Some(host), ..gpu(241, None, true) });
    assert!(with_host(80 * KIB).is_ok());
    assert!(matches!(
        with_host(79 * KIB),
        Err(ErrorKind::NoRoomToPin { needed_bytes: 81_920, .. })
    ));
}

#[test]
fn on_the_cpu_weights_beyond_the_memory_are_paged() {
    let paged =
        |host| plan(&model(false, 64), &Room { host, gpu: None }).ok().unwrap().memory.paged_bytes;
    assert_eq!([Some(200 * KIB), Some(232 * KIB), None].map(paged), [32 * KIB, 0, 0]);
}
