//! A seeded property test: whatever is done to a list of operators, reading it ends in a value or an error.

use aotload_abi::backends::ProxyNodes;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_list_of_operators_and_a_schema(of_schema in any::<bool>(), place in any::<Index>(), text in r#"[\[\](){}",=?*0-9é ]{0,3}"#) {
        let mut texts = [
            r#"{"nodes":[{"node":{"target":"a::b","inputs":[{"name":"n","arg":{"as_ints":[1,2]}}],"outputs":[{"as_tensor":{}}]}}]}"#,
            r#"a::b(SymInt[2] n, *, Tensor(a!)? x=None, int[] d=[-1], str s="a") -> Tensor"#,
        ].map(String::from);
        let changed = &mut texts[usize::from(of_schema)];
        changed.insert_str(place.index(changed.len()), &text);
        let outcome = ProxyNodes::parse(texts[0].as_bytes()).map(|it| it.check_against(&texts[1]));
        assert!(!text.is_empty() || matches!(outcome, Ok(Ok(()))));
    }
}
