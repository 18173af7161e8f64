/// Max-pools `[batch, channels, depth, height, width]`: first within each plane, then across the planes.
pub fn max_pool3d(
    x: Tensor<5>,
    kernel: [usize; 3],
    stride: [usize; 3],
    padding: [usize; 3],
) -> Tensor<5> {
    let [batch, channels, depth, height, width] = x.dims();
    let within = MaxPoolOptions::new([kernel[1], kernel[2]])
        .with_stride([stride[1], stride[2]])
        .with_padding([padding[1], padding[2]]);
    let mut x = max_pool2d(x.reshape([batch, channels * depth, height, width]), within);
    let [_, _, height, width] = x.dims();
    x = x.reshape([batch, channels, depth, height * width]);
    if [kernel[0], stride[0]] != [1, 1] {
        let across = MaxPoolOptions::new([kernel[0], 1])
            .with_stride([stride[0], 1])
            .with_padding([padding[0], 0]);
        x = max_pool2d(x, across);
    }
    let depth = x.dims()[2];
    x.reshape([batch, channels, depth, height, width])
}
