"""From a decoded picture to posed geometry. Start at `compact.CompactEstimator.estimate`, which runs, in order:

detection     where hands and objects are
hand          each hand's rough mesh
object        each object's name and rough pose
added         the same for objects that `add-object` has added, with `pose_fit`
association   which hand handles which object, and their depths
fusion        a second opinion on the joints
large         joins the large model's answers with the compact stages'
shape         a surface for a held thing without a name
collision     after the refinement, no hand sinks into its object

The predictor then applies `depth_fit` if there is a depth image, and `mano_fit` if there is a MANO file.

`config` holds every threshold, `crops` the virtual cameras, and `estimates` what goes in and comes out. Each step is a
generator that asks for graphs, so that `batching` can run many pictures and hands at once. `paper` is the paper's
own network, guided by the compact one. In a video, `tracking` takes the place of detection on most frames.
"""
