//! A package's list of proxied operators, after a line with the schema to plan them against.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some((schema, json)) = text.split_once('\n')
        && let Ok(nodes) = aotload_abi::backends::ProxyNodes::parse(json.as_bytes())
    {
        let _ = nodes.check_against(schema);
    }
});
