use std::collections::VecDeque;

use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::{CUevent, CUstream, CUstream_flags};

use crate::context::{Event, Work};
use crate::state::{refuse, require};

export! {
    fn cuCtxSynchronize(state) {
        state.current()?.wait_for_every_stream()
    }

    fn cuStreamCreate(state, stream: *mut CUstream, flags: u32) {
        let independent = flags == CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        require(independent, CUDA_ERROR_NOT_SUPPORTED, "only non-blocking streams are modelled")?;
        *stream = state.current()?.streams.insert(VecDeque::new()) as CUstream;
        Ok(())
    }

    fn cuStreamSynchronize(state, stream: CUstream) {
        state.current()?.wait(stream as usize, None)
    }

    fn cuEventCreate(state, event: *mut CUevent, flags: u32) {
        require(flags == 0, CUDA_ERROR_NOT_SUPPORTED, "only default events are modelled")?;
        *event = state.current()?.events.insert(Event::default()) as CUevent;
        Ok(())
    }

    fn cuEventDestroy_v2(state, event: CUevent) {
        state.current()?.events.remove(event as usize)
    }

    fn cuEventRecord(state, event: CUevent, stream: CUstream) {
        let (context, event, stream) = (state.current()?, event as usize, stream as usize);
        *context.events.get(event)? = Event { stream: Some(stream), reached: None };
        context.start(stream, Work::Record { event })
    }

    fn cuEventSynchronize(state, event: CUevent) {
        let context = state.current()?;
        let stream = context.events.get(event as usize)?.stream;
        stream.map_or(Ok(()), |stream| context.wait(stream, Some(event as usize)))
    }

    fn cuEventElapsedTime(state, milliseconds: *mut f32, start: CUevent, end: CUevent) {
        let context = state.current()?;
        let mut seconds = |event: CUevent| {
            let reached = context.events.get(event as usize)?.reached;
            let early = || refuse(CUDA_ERROR_NOT_READY, "the event has not been waited for");
            reached.map(|time| time.as_secs_f64()).ok_or_else(early)
        };
        *milliseconds = ((seconds(end)? - seconds(start)?) * 1000.0) as f32;
        Ok(())
    }
}
