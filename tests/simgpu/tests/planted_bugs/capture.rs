//! Breaking the rules of stream capture, and misusing a graph.

use CUstreamCaptureMode::*;

use super::*;

fn begin(stream: CUstream, mode: CUstreamCaptureMode) {
    unsafe { cuStreamBeginCapture_v2(stream, mode) }.result().unwrap();
}

fn end(stream: CUstream) -> CUresult {
    unsafe { cuStreamEndCapture(stream, &mut null_mut()) }
}

fn captured(stream: CUstream, work: impl FnOnce()) -> CUgraphExec {
    begin(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    work();
    let graph = made(|it| unsafe { cuStreamEndCapture(stream, it) });
    made(|it| unsafe { cuGraphInstantiateWithFlags(it, graph, 0) })
}

fn copy(to: CUdeviceptr, from: CUdeviceptr, stream: CUstream) -> CUresult {
    unsafe { cuMemcpyDtoDAsync_v2(to, from, 4, stream) }
}

fn replay(graph: CUgraphExec, stream: CUstream) {
    unsafe { cuGraphLaunch(graph, stream) }.result().unwrap();
}

/// `bug` fails with `code`, and the capture is lost, but the stream works again after it.
#[track_caller]
fn assert_ends_the_capture(stream: CUstream, code: CUresult, bug: impl FnOnce() -> CUresult) {
    let start = upload(&[1.0, 2.0], stream);
    begin(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    assert_eq!(bug(), code);
    assert_eq!(copy(start, start + 4, stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    assert_eq!(end(stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    assert_eq!(download(start, stream), [1.0]);
}

#[test]
fn expecting_captured_work_to_have_run() {
    on_gpu("", |stream| {
        let start = upload(&[1.0, 2.0], stream);
        let graph = captured(stream, || copy(start, start + 4, stream).result().unwrap());
        assert_eq!(download(start, stream), [1.0]);
        for value in [3.0, 4.0] {
            send(start + 4, &[value], stream).result().unwrap();
            replay(graph, stream);
            assert_eq!(download(start, stream), [value]);
        }
    });
}

#[test]
fn waiting_allocating_or_freeing_in_a_capture() {
    on_gpu("", |stream| unsafe {
        let (other, start, mut host) = (new_stream(), allocate(4), [0f32]);
        let bugs: [&mut dyn FnMut() -> CUresult; 7] = [
            &mut || synchronize(stream),
            &mut || synchronize(other),
            &mut || cuCtxSynchronize(),
            &mut || cuMemAlloc_v2(&mut 0, 1),
            &mut || cuMemFree_v2(start),
            &mut || send(start, &[1.0], stream),
            &mut || cuMemcpyDtoHAsync_v2(host.as_mut_ptr().cast(), start, 4, stream),
        ];
        for bug in bugs {
            assert_ends_the_capture(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, bug);
        }
    });
}

#[test]
fn asking_about_an_event_of_a_capture_or_waiting_for_one_outside_it() {
    on_gpu("", |stream| unsafe {
        let event = made(|it| cuEventCreate(it, 0));
        for ask in [cuEventQuery, cuEventSynchronize] {
            assert_ends_the_capture(stream, CUDA_ERROR_CAPTURED_EVENT, || {
                cuEventRecord(event, stream).result().unwrap();
                ask(event)
            });
        }
        cuEventRecord(event, new_stream()).result().unwrap();
        let wait = || cuStreamWaitEvent(stream, event, 0);
        assert_ends_the_capture(stream, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, wait);
    });
}

#[test]
fn using_the_default_stream_beside_a_capture_of_a_blocking_one() {
    on_gpu("", |_| unsafe {
        let (blocking, start) = (made(|it| cuStreamCreate(it, 0)), allocate(8));
        let bug = || copy(start, start + 4, null_mut());
        assert_ends_the_capture(blocking, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, bug);
        let refused = cuStreamBeginCapture_v2(null_mut(), CU_STREAM_CAPTURE_MODE_RELAXED);
        assert_eq!(refused, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    });
}

#[test]
fn a_global_capture_while_another_thread_allocates() {
    on_gpu("", |stream| {
        for (mode, expected) in [
            (CU_STREAM_CAPTURE_MODE_GLOBAL, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
            (CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CUDA_SUCCESS),
        ] {
            begin(stream, mode);
            let elsewhere = thread::spawn(|| {
                enter(0);
                unsafe { cuMemAlloc_v2(&mut 0, 1) }
            });
            assert_eq!(elsewhere.join().unwrap() == CUDA_SUCCESS, expected == CUDA_SUCCESS);
            assert_eq!(end(stream), expected);
        }
    });
}

#[test]
fn ending_a_capture_on_another_thread() {
    on_gpu("", |stream| {
        begin(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
        let address = stream as usize;
        let elsewhere = thread::spawn(move || {
            enter(0);
            end(address as CUstream)
        });
        assert_eq!(elsewhere.join().unwrap(), CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    });
}

#[test]
fn capturing_cublas_without_a_workspace() {
    on_gpu("", |stream| {
        let (handle, matrices) = (blas_handle(stream), operands(stream));
        let product = || multiply(handle, (N, 2), matrices, cudaDataType::CUDA_R_32F);
        let give_workspace = |start: CUdeviceptr| {
            unsafe { blas::cublasSetWorkspace_v2(handle, start as _, MIB) }.result().unwrap();
        };
        let workspace = allocate(MIB);
        give_workspace(workspace);
        // The bug: choosing a stream takes the workspace away.
        unsafe { blas::cublasSetStream_v2(handle, stream.cast()) }.result().unwrap();
        begin(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
        assert_eq!(product(), Status::CUBLAS_STATUS_NOT_SUPPORTED);
        assert_eq!(end(stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);

        give_workspace(workspace);
        replay(captured(stream, || product().result().unwrap()), stream);
        assert_eq!(download(matrices[2], stream), [531.0, 642.0]);
    });
}

#[test]
fn launching_a_graph_whose_memory_has_been_freed() {
    on_gpu("", |stream| {
        let start = allocate(8);
        let graph = captured(stream, || copy(start, start + 4, stream).result().unwrap());
        unsafe { cuMemFree_v2(start) }.result().unwrap();
        replay(graph, stream);
        assert_eq!(synchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn leaking_a_graph() {
    on_gpu("", |stream| {
        captured(stream, || ());
        assert_eq!(report().live["graphs"], 2);
    });
}
