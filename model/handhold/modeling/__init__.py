"""Dense Mutual Attention (Wang, Mao and Li, WACV 2023) in PyTorch. `registry` lists the models.

The paper's figure, from left to right:

    In the paper                      The full network, `paper/`     The shipped one, `compact/`
    Hand and object encoders          layers.resnet                  layers.mobile
    Rough hand mesh, in lixels        paper.heads.PointHead          compact.hand_stage
    Rough object                      paper.heads.PointHead          compact.object_stage, as a pose
    Object mask                       paper.heads.MaskHead           compact.object_stage
    Node features                     paper.network                  compact.grasp_stage
    Graph convolution blocks          layers.graph, put together by layers.refiner for both
    Dense mutual attention            layers.attention, likewise
    Vertex offsets and object pose    paper.network                  compact.grasp_stage

The paper is given the crop, the side and the object. `compact.detector`, `compact.verifier` and `compact.locator`
find them. Beyond the paper, `compact.joint_head` gives a second opinion on the joints, `compact.shape_stage` a surface
for a thing without a mesh, and `compact.added_heads` finds the objects that users add. `large/` has second heads for
the detector, the hand and the shape, on a frozen DINOv2.
"""
