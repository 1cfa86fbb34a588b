#include <webp/decode.h>
#include <webp/demux.h>

#include "engine/data/images/image.h"

static Status damaged(void) {
    return INVALID("the WebP is cut off or damaged");
}

/* Of an animation, the first frame. The demuxer has checked that it lies within the canvas. */
Status decode_webp(Bytes file, Image *image) {
    Status status = OK;
    WebPIterator frame = {0};
    WebPChunkIterator exif = {0};
    WebPDemuxer *parts = WebPDemux(&(WebPData){file.data, (size_t)file.size});
    if (!parts || !WebPDemuxGetFrame(parts, 1, &frame)) TRY(damaged());
    TRY(image_allocate(image, WebPDemuxGetI(parts, WEBP_FF_CANVAS_WIDTH),
                       WebPDemuxGetI(parts, WEBP_FF_CANVAS_HEIGHT)));
    const int64_t stride = 4 * image->width, start = frame.y_offset * stride + 4 * frame.x_offset;
    if (!WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size, image->pixels + start,
                            (size_t)(stride * image->height - start), (int)stride))
        TRY(damaged());
    if (WebPDemuxGetChunk(parts, "EXIF", 1, &exif))
        image->orientation = exif_orientation((Bytes){exif.chunk.bytes, (int64_t)exif.chunk.size});
done:
    WebPDemuxReleaseChunkIterator(&exif);
    WebPDemuxReleaseIterator(&frame);
    WebPDemuxDelete(parts);
    return status;
}
