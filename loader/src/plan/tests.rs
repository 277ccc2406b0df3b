use aotload_abi::ConstantRecord;

use super::*;
use crate::DType;
use crate::Device;
use crate::constant::{Role, constants_of};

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
    let gpu =
        GpuRoom { device, free, total, budget, reserve, may_offload, may_use_storage: false, ring };
    Room { host: host(u64::MAX, false), gpu: Some(gpu) }
}

fn host(bytes: u64, is_stated: bool) -> Budget {
    Budget {
        bytes,
        is_stated,
        overhead: 0,
        reserve: Some(0),
        runners: 1,
        token_bytes: None,
        is_paged: false,
        streams: true,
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
    // A copy of the largest one needs room too.
    let both = ["layers.0.up.weight", table, "output.weight"];
    assert_eq!(offloaded(&constants, 242 - 64 - 9), both);
}

#[test]
fn experts_go_before_any_dense_weight() {
    let mut constants = model(true, 64);
    (constants[3].role, constants[4].role) = (Role::Expert, Role::Expert);
    constants[1].role = Role::Tied;
    constants.swap(0, 3);
    constants[0].record.bytes = 0..8 * 1024;
    assert_eq!(offloaded(&constants, 225), ["layers.0.down.weight", "norm.scale"]);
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
        |bytes| plan(&model(true, 64), &Room { host: host(bytes, false), ..gpu(241, None, true) });
    assert!(with_host(80 * KIB).is_ok());
    assert!(matches!(
        with_host(79 * KIB),
        Err(ErrorKind::NoRoomToPin { needed_bytes: 81_920, .. })
    ));
}

#[test]
fn what_cannot_be_pinned_stays_in_its_file_unless_it_is_a_table_or_may_change() {
    let room = Room { host: host(130 * KIB, true), ..gpu(42, None, true) }.with_storage(true);
    let plan = plan(&model(true, 64), &room).ok().unwrap();
    let mapped = plan.homes.iter().filter(|it| *it.1 == Home::Mapped).map(|it| *it.0);
    assert_eq!(Vec::from_iter(mapped), [0, 4, 5]);
    assert!(plan.memory.paged_bytes > 0 && plan.memory.offloaded_bytes == 88 * KIB);
}

/// Llama 8B's matrices, or else with experts in place of each layer's largest.
fn large_model(has_experts: bool) -> Vec<Constant> {
    let constant = |name: String, sizes: &[usize], role| {
        let bytes = 0..2 * sizes.iter().product::<usize>();
        let record =
            ConstantRecord { name, bytes, ..ConstantRecord::new(DType::Bf16, sizes, sizes, false) };
        Constant { record, role, is_read_only: true }
    };
    let layer = |at| {
        let attention = [4096, 1024, 1024, 4096]
            .map(|it| constant(format!("{at}.attention.w.weight"), &[it, 4096], Role::Dense));
        let name = format!("{at}.mlp.w.weight");
        let mlp = match has_experts {
            true => constant(name, &[14, 1024, 4096], Role::Expert),
            false => constant(name, &[14336, 4096], Role::Dense),
        };
        attention.into_iter().chain(vec![mlp; 3])
    };
    let ends = [Role::Table, Role::Dense].map(|it| constant("end".into(), &[128_256, 4096], it));
    (0..32).flat_map(layer).chain(ends).collect()
}

fn host_plan(constants: &[Constant], budget: &Budget) -> Result<HostPlan, ErrorKind> {
    budget.plan(constants, &Vec::from_iter(0..constants.len()))
}

#[test]
fn every_budget_from_the_least_on_is_kept() {
    for (has_experts, runners) in [(false, 1), (true, 1), (false, 3), (true, 2)] {
        let constants = &large_model(has_experts);
        let budget =
            |bytes| Budget { reserve: None, overhead: 50 << 20, runners, ..host(bytes, true) };
        let Err(ErrorKind::BudgetTooSmall { least_bytes, .. }) = host_plan(constants, &budget(0))
        else {
            panic!("it was not refused");
        };
        assert!(least_bytes < 200 << 20 && host_plan(constants, &budget(least_bytes - 1)).is_err());
        for bytes in (least_bytes..17 << 30).step_by(37 << 20) {
            let plan = host_plan(constants, &budget(bytes)).ok().unwrap();
            let weights = plan.resident_bytes + runners * plan.buffer_bytes + plan.slack_bytes;
            assert!((50 << 20) + weights + plan.working_bytes / 2 * 3 <= bytes, "{bytes}");
            assert!(plan.policies.is_empty() || bytes < 16 << 30);
        }
    }
}

#[test]
fn streamed_weights_are_spread_over_the_layers_and_little_more_than_what_does_not_fit() {
    let constants = &large_model(false);
    let plan = host_plan(constants, &host(11 << 30, false)).ok().unwrap();
    let read_whole: u64 =
        constants.iter().filter(|it| it.is_read_whole()).map(Constant::bytes).sum();
    assert!(plan.call_read_bytes < (read_whole - (11 << 30)) * 5 / 4);
    let streamed = plan.policies.iter().filter(|it| *it.1 == Policy::Streamed).map(|it| it.0 / 7);
    let layers = Vec::from_iter(streamed);
    assert!(
        layers[0] == 0 && layers.ends_with(&[31]) && layers.windows(2).all(|it| it[1] - it[0] <= 2)
    );
    assert_eq!([224, 225].map(|at| plan.policies.get(&at)), [Some(&Policy::Mapped), None]);
}

#[test]
fn the_dense_weights_stay_and_the_rest_of_the_room_caches_experts() {
    let constants = &large_model(true);
    let plan = host_plan(constants, &host(6 << 30, true)).ok().unwrap();
    let is_as_its_role = |(at, constant): (usize, &Constant)| match constant.role {
        Role::Expert => plan.policies[&at] == Policy::Cached,
        role => plan.policies.contains_key(&at) == (role == Role::Table),
    };
    assert!(constants.iter().enumerate().all(is_as_its_role));
    assert!(plan.resident_bytes + plan.buffer_bytes > (6 << 30) - (100 << 20));
}

#[test]
fn a_default_budget_refuses_nothing() {
    let plan = host_plan(&model(false, 64), &host(20 * KIB, false)).ok().unwrap();
    assert!(plan.policies.is_empty() && plan.paged_bytes == 212 * KIB);
}
