"""Every threshold of the pipeline, and its fitted calibration.

Thresholds belong to the weights that they were chosen for, so a bundle carries them in its `config.json`, and that
file is what runs. The defaults here fill in what an older bundle lacks: changing one changes that bundle's answers.

Units: "radii" are those of the circle around a hand's joints or around an object. "Overlap" is the intersection over
union of the squares around two circles, and "nesting" the share of the smaller square that lies in the larger.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from scipy.special import expit

from handhold.bundle.manifest import CONFIG_FILE, Bundle
from handhold.errors import ModelError

Evidence = Mapping[str, float]


@dataclass(frozen=True)
class Logistic:
    """A logistic regression. Evidence that it has no weight for counts nothing."""

    weights: dict[str, float]
    bias: float
    threshold: float  # the least chance that is reported

    def chance(self, evidence: Evidence) -> float:
        return float(expit(self.bias + sum(self.weights.get(name, 0) * value for name, value in evidence.items())))


@dataclass(frozen=True)
class Calibration:
    """Fitted on held-out photographs when the detection stages are trained."""

    hand: Logistic  # that a hand is there
    name: Logistic  # that an object's name is right


@dataclass(frozen=True)
class DetectionConfig:
    """From the detector's cells to candidates for hands."""

    min_vote_chance: float = 0.33  # a cell that is less sure does not vote
    max_log_radius: float = 3.0  # log ratio to the typical radius; bounds the vote of an untrained or confused cell
    same_vote_distance: float = 0.55  # radii between the centres of two votes for one hand
    same_vote_log_ratio: float = 0.7  # of their radii; a hand before a much larger one is another hand
    vote_power: float = 3.0  # of a vote's chance in the mean, so that doubtful cells barely move it
    vote_rounds: int = 2  # the second gathers around the mean, as the best cell's own vote may be off
    max_candidates: int = 12  # bounds the verifier's work
    part_nesting: float = 0.75  # a result that lies so far within a better one, or around it, is a part of that hand
    same_hand_overlap: float = 0.3  # at which two circles may be around one hand
    likely_chance: float = 0.42  # under it, a candidate is seldom a hand
    unvoted_chance_share: float = 0.8  # of `min_vote_chance`, for a candidate that no cell voted for: just under a vote
    # The detector sees hands from an eighth of its input up. Tiles of two fifths bring that to a twentieth.
    tile_side: float = 0.4  # of the picture's longer side
    tile_overlap: float = 0.1  # of a tile, so that a tiny hand on a seam is whole in one
    max_tiled_radius: float = 0.55  # of half a tile; a larger hand is cut by the tile, and left to the whole picture
    never_tiled_side: float = 280  # pixels; a picture this small has no detail for tiles to find
    always_tiled_side: float = 480  # pixels; in a smaller picture, a close-up leaves no room for a tiny hand
    close_up_radius: float = 0.09  # of the picture's longer side; a likely hand this large makes it a close-up
    hand_box_margin: float = 2.0  # radii searched around the user's box: the detector needs the surroundings


@dataclass(frozen=True)
class LocatorConfig:
    """From the locator's cells to one hand and one object."""

    vote_spread: float = 0.6  # radii within which cells agree with the best one
    min_vote_spread: float = 0.03  # half windows added to that, or a tiny subject would get a single vote
    vote_power: float = 2.0  # of a cell's score in the mean, so that doubtful cells barely move it
    vote_rounds: int = 2  # the second gathers around the mean, as the best cell's own vote may be off
    grasp_hand_logit: float = 3.0  # a hand this sure, with a known object, is a confident grasp: what it knows best
    grasp_max_none_chance: float = 0.5  # of "no known object", under which that hand has one
    given_handled_floor: float = 0.05  # chance added to "handled", as a named object may lie untouched
    given_name_floor: float = 0.01  # chance added to the given name, so that an unrecognised object is still placed
    unknown_cell_base: float = 1.3  # a cell weighs this less its chance of "none": unknown things count, but less
    half_reach: float = 0.8  # summed radii from the hand at which an object is half as likely the handled one
    reach_power: float = 4.0  # how steeply that chance falls: hardly at all for what touches the hand
    max_reach: float = 2.0  # summed radii beyond which it is another hand's or nobody's
    excluded_distance: float = 0.5  # radii from a rejected object within which a cell votes for it again
    retry_margin: float = 1.9  # hand radii that a search for another object spans: what the hand can hold
    zoom_rounds: int = 2  # each costs a run of the locator
    zoom_fill: float = 0.62  # of the window; a smaller subject is located again, in a window of its own
    zoom_max_none_chance: float = 0.7  # of "no known object", above which the window is set by the hand alone
    zoom_margin: float = 1.3  # of the subject's size, since it was measured from afar
    zoom_bare_hand_margin: float = 1.5  # hand radii, to leave room for an object that was too small to see
    zoom_stop_radius: float = 64  # pixels; a smaller window is already enlarged, and holds no more detail
    zoom_min_radius: float = 48  # pixels; the locator enlarges no window more than twice


@dataclass(frozen=True)
class VerificationConfig:
    """The check of each candidate on its own crop."""

    decided_logit: float = 3.0  # of presence, either way; a less clear candidate is checked again in a mirror
    detector_weight: float = 3.0  # of its logit in a rank, where the verifier's weighs 1; its logits span less
    grasp_weight: float = 1.5  # of the locator's logit for a confident grasp, which the others often miss
    # The side. Networks that were tuned on renders are overconfident on photographs, and count least.
    side_weight: float = 2.0  # of the verifier's logit
    joint_head_side_weight: float = 1.0  # of its logit
    locator_side_weight: float = 0.25  # of its logit
    decided_side_logit: float = 7.0  # of their sum; under it, a mirror is checked too, and both sides are posed
    grasp_part_nesting: float = 0.6  # a candidate that lies so far within the locator's hand is what shows of it
    fragment_radius: float = 0.5  # of that hand's; a smaller part is fingertips on the object's far side
    grasp_agreed_overlap: float = 0.4  # of the locator's circle and the detector's, to pose the hand at once
    agreed_overlap: float = 0.6  # at which the locator's circle and the verifier's say the same
    min_locator_logit: float = 0.0  # under even odds, the locator's hand is no candidate
    hidden_landmark_logit: float = 0.0  # under even odds, the verifier's joints cover only what shows of a hand


@dataclass(frozen=True)
class HandConfig:
    """The hand stage, and what makes its mesh a possible hand."""

    min_rank: float = -0.5  # logit; a candidate ranked lower is not worth a run of the hand stage
    spare_candidates: int = 2  # that run beyond `max_hands`, since some will be rejected
    same_joints_distance: float = 0.55  # radii; results whose joints are on average nearer are of one hand
    pair_joints_distance: float = 0.25  # the same, for results that are surely a left and a right hand
    max_evidence_logit: float = 8.0  # beyond it, a network's certainty says no more
    disagreement_floor: float = 0.05  # radii; the networks define the joints differently by about this much
    side_logit_weight: float = 0.15  # of the hand stage's logit when the sides are compared, beside the verifier's sum
    side_error_weight: float = 5.0  # of the mean log joint error: the wrong side leaves the joints less certain
    min_radius: float = 0.055  # metres; a crop is never tighter than a fist
    recrop_distance: float = 0.22  # `Circle.distance`; a crop this far from its result is taken again
    upright_cosine: float = 0.8  # of the angle between hand and crop, under which it is taken again, upright
    min_direction_length: float = 0.5  # radii from wrist to knuckles; a hand seen end-on has no direction
    bone_play: float = 0.08  # of a bone's length, by which real hands differ from the model's proportions
    photograph_error: float = 1.35  # times the errors that the hand stage expects, which it learnt on renders
    right_joint_error: float = 0.02  # metres from the wrist-relative truth; `joint_confidence` is the chance of less


@dataclass(frozen=True)
class FusionConfig:
    """Between the hand stage's joints and the joint head's."""

    recrop_distance: float = 0.15  # as `Circle.distance`; the joint head needs a better crop than the verifier does
    upright_cosine: float = 0.9  # of the angle between hand and crop, under which it runs again, upright
    agreed_share: float = 0.5  # of the joint head, where the two nearly agree
    conflict_gap: float = 0.02  # metres between their places for a joint, from which one of them is likely wrong
    conflict_power: float = 3.0  # how steeply that chance rises with the gap
    half_side: float = 0.2  # metres for each half side of the head's crop, when the two's expected errors are compared
    trust_power: float = 3.0  # of the ratio of two expected errors, which gives the odds of the smaller being right
    poor_crop_odds: float = 0.5  # of the head's answer on a poor crop against a good one's, at equal expected errors
    empty_wrist_share: float = 0.2  # of the head's usual share: the hand stage places an empty hand's wrist better
    error_share: float = 0.5  # of their gap, that adds to a joint's expected error


@dataclass(frozen=True)
class LargeConfig:
    """How the large model's answers are joined with the compact stages'."""

    hand_share: float = 0.4  # of the large head, where both expect the same error
    trust_power: float = 1.0  # of the ratio of the two expected errors, which multiplies the odds of that share
    error_share: float = 0.25  # of the gap between their joints, that adds to a joint's expected error
    view_turn: float = 0.2  # radians each way, of the further crops over which the compact networks are averaged
    view_zoom: float = 1.07  # and their factor each way
    side_share: float = 0.5  # of the large head in the logit of the side
    shape_share: float = 0.7  # and in the outline and the depths of a held thing
    min_rank: float = -6.0  # in place of the hand stage's: the large head knows hands that the verifier does not


@dataclass(frozen=True)
class ObjectConfig:
    """The object stage."""

    max_none_chance: float = 0.95  # of the locator's "no known object", above which the stage does not run
    recrop_distance: float = 0.13  # `Circle.distance`; a crop this far from its result is taken again
    hopeless_log_odds: float = 7.5  # against a name, beyond which no further crop could save it
    decided_log_odds: float = -0.5  # for a name; under it, turned crops check it, where a chance likeness seldom holds
    min_locator_log_odds: float = -1.0  # of that name, under which turned crops could not save it
    same_object_overlap: float = 0.35  # of two hands' results for one thing
    # An object that release 0.1 added has its own stage. That never saw the trained ones and takes some for its own,
    # so it must be very sure to win.
    misnamed_chance: float = 0.005  # that a trained object's name is wrong however sure it is
    max_added_logit: float = 20.0  # beyond it, an added object's certainty says no more
    min_lead_share: float = 1 / 3  # of all the names' chances, that the best needs to be taken without evidence
    runner_up_chance: float = 0.5  # by its own stage, at which an overruled added object is kept in reserve


@dataclass(frozen=True)
class AddedConfig:
    """The search for the objects that `add-object` has added."""

    hand_margin: float = 1.9  # hand radii that the search beside a hand spans: what the hand can hold
    min_chance: float = 0.7  # a cell that is less sure does not vote
    min_radius: float = 14  # pixels; any smaller blob, once enlarged, looks like a blurred view of the object
    proposals: int = 2  # of all the objects together, that the surface head checks
    min_search_logit: float = 2.5  # of a proposal, under which it is seldom right and is not checked
    min_promise: float = 0.6  # log odds of a crop's patches against chance, under which no pose is fitted
    fit_weight: float = 0.5  # of a first fit's logit in choosing a proposal, where the search head's weighs 1
    min_polished_chance: float = 0.03  # of a first fit, under which a better crop would not save it
    final_chance: float = 0.3  # of a fit, above which the hand is moved to suit it and not it to suit the hand
    depth_error: float = 0.025  # of a fit's log depth, which its outline decides
    # An object that the user names is there, so the whole picture is searched, and less sure cells vote.
    min_named_chance: float = 0.1
    named_proposals: int = 3
    same_pose_turn: float = 0.3  # radians; the last two fits are averaged if they differ by less
    close_up_margin: float = 1.6  # half sides of the picture in the widest window, for an object that fills a `box`
    middle_tile_side: float = 0.55  # of the picture's longer side
    least_tile_side: float = 0.29  # finds an object whose radius is a thirtieth of that side
    least_tile_pixels: float = 90  # a smaller tile would be enlarged, and holds no more detail
    tile_overlap: float = 0.15  # of a tile
    # The check of a fit. Its weights are chosen, not fitted, so its chance is only a score.
    present_weight: float = 0.3  # of the surface head's logit, which alone is overconfident
    patches_weight: float = 3.0  # of their mean log odds against chance
    overlap_weight: float = 8.0  # of the fitted silhouette with the seen one
    hue_weight: float = -15.0  # of the distance between the scan's and the picture's shares of red, green and blue
    fit_bias: float = -13.0
    min_fit_chance: float = 0.5  # no fit reached it in photographs without the object

    @property
    def fit_check(self) -> Logistic:
        weights = {"present": self.present_weight, "patches": self.patches_weight, "overlap": self.overlap_weight}
        return Logistic(weights | {"hue_error": self.hue_weight}, self.fit_bias, self.min_fit_chance)


@dataclass(frozen=True)
class PoseFitConfig:
    """An added object's pose, from its surface head's maps. Lengths are in half sides of the crop."""

    chance_floor: float = 0.15  # of a patch's odds against chance, so that one wrong cell cannot veto a rotation
    area_power: float = 0.5  # of a silhouette's area in its score; at 0, a small one would hide inside a large one
    guesses: int = 3  # that are refined
    overlap_weight: float = 3.0  # of the silhouettes' overlap, against the patches' log odds, in choosing among them
    distinct_turn: float = 0.6  # radians; a guess that is nearer to a better one would be refined to the same pose
    max_mask_logit: float = 4.0  # beyond it, the head's certainty says no more
    hidden_doubt: float = 0.7  # the share of that certainty that is lost where the object is hidden
    max_colour_logit: float = 3.0  # a rare colour says no more
    colour_weight: float = 0.5  # of a pixel's colour against the head's mask, which is surer but less sharp
    edge_sharpness: float = 0.5  # of the summed logits across an outline, as neighbouring pixels err together
    outline_error: float = 0.015  # of the clearest edge: a pixel of the crop
    mask_erosion: float = 0.002  # by which the head's masks are too small, as it leaves out what it doubts
    outer_deviations: float = 1.5  # an edge that is farther outside the outline counts less and less
    inner_deviations: float = 1.1  # one inside it gives way sooner: it may be that of something in front
    patch_error: float = 0.08  # of the place of a cell's patch, allowing that neighbouring cells err together
    patch_reach: float = 0.35  # a patch that the pose puts farther from a cell is a rival answer, such as a twin's
    patch_scale_error: float = 0.1  # log ratio by which the patches may seem smaller than the outline
    max_size_ratio: float = 1.4  # between the fitted object and the one that the crop was cut for, either way
    turn_step: float = 0.1  # radians; damps each step
    shift_step: float = 0.1  # the object's radii, and the log of its distance; damps each step


@dataclass(frozen=True)
class ShapeConfig:
    """Things without a name."""

    held_chance: float = 0.5  # that a hand holds anything, from which a surface is reported; fitted in training
    asked_held_chance: float = 0.1  # the same with `object=unknown`, which a user sends who expects a thing
    outline_chance: float = 0.25  # of a cell in the outline; under a half, as the ends of things are doubted
    outline_share: float = 0.4  # of the best cell's chance, which is used where that is low: something is held
    same_thing_overlap: float = 0.35  # of two hands' results for one thing


@dataclass(frozen=True)
class AssociationConfig:
    """Whether a hand handles an object, judged by their depths. Residuals are in standard deviations."""

    bystander_residual: float = 3.3  # at which the object is as likely a bystander as the handled thing
    # Where the depths leave a grasp in doubt, the shape stage says whether the hand looks as if it held something.
    doubtful_residual: float = 2.5  # by which the object is too near: it is in a small hand, or in front of any hand
    small_hand_logit: float = 1.0  # of holding, above which the hand is then taken for a small one
    small_hand_residual: float = 6.5  # in place of `bystander_residual`, for such a hand; beyond it is an infant's
    doubtful_touch_logit: float = 3.0  # of the grasp stage's, under which a touch is in doubt
    holding_weight: float = 0.5  # of the logit of holding, which is then added to that
    bystander_slope: float = 2.0  # logits for each further deviation, so that a bystander is soon left where it is
    max_residual: float = 4.5  # no hand is large enough for an object that is farther still
    given_depth_error: float = 0.02  # log ratio; of a hand's middle, once the depth of its wrist is given
    tilt_share: float = 0.55  # of a joint's expected error that lies along the line of sight
    max_tilt_residual: float = 3.0  # a given wrist depth that misses by more is a wrong focal length, and no tilt


@dataclass(frozen=True)
class CollisionConfig:
    """How far each thing may plausibly be off. The image fixes the object across the view, so the fingers give way."""

    object_along_sight: float = 0.008  # metres
    object_across_sight: float = 0.001  # metres
    hand_turn: float = 0.025  # radians, of the whole hand
    bone_turn: float = 0.16  # radians, of each finger bone
    dent: float = 0.001  # metres that skin gives way
    clearance: float = 0.008  # metres kept by a hand that does not touch: beyond the default contact threshold
    softness: float = 0.002  # metres of error in the surfaces; a smaller violation is left
    rounds: int = 4  # of Gauss–Newton; each costs a query of distances
    vertices_per_contact: float = 5.0  # neighbours err together, so this many count as one measurement
    apart_logit: float = 1.3  # of touching; under it, most hands in the training scenes that look close do not touch
    touching_logit: float = 1.9  # of touching in the training scenes before anything is seen; above it, a gap is closed


@dataclass(frozen=True)
class DepthConfig:
    """Fitting to a depth image. A sample is its z at one vertex's pixel. Checked on renders only."""

    raster_size: int = 96  # pixels across a grasp, in which its hidden vertices are found
    hidden_behind: float = 0.008  # metres behind the nearest surface at its pixel, from which a vertex is hidden
    min_facing: float = 0.3  # cosine between a normal and the way to the camera; nearer the outline, samples miss
    # The vote on the distance.
    max_factor: float = 3.0  # by which it may be off, as with a wrong focal length
    agreement: float = 0.012  # metres by which an estimated surface differs from the true one, apart from distance
    see_through_cost: float = 0.5  # votes against, for a sample behind the surface
    factor_cost: float = 0.5  # share of the votes, times the squared log of the factor: the estimate counts a little
    min_samples: int = 8  # that must agree
    min_support: float = 0.15  # share of the known samples that must agree
    # The hand's registration: how far each thing may plausibly be off, after that vote.
    factor_error: float = 0.03  # share of distance and size together
    shift: float = 0.005  # metres
    hand_turn: float = 0.2  # radians
    bone_turn: float = 0.15  # radians
    across_error: float = 0.012  # metres, of each joint across the view
    sample_error: float = 0.012  # metres; several times a sensor's noise, since neighbours err together
    first_reach: float = 0.02  # metres from the mesh at which a sample's weight fades, in the first round
    last_reach: float = 0.008  # and in the last
    rounds: int = 6
    object_error: float = 0.003  # metres along the line of sight, which collision may still move an object


@dataclass(frozen=True)
class TrackingConfig:
    """From frame to frame. "Widths" are those of a hand or an object in the image."""

    search_interval: float = 0.4  # seconds; a new hand must be noticed within half a second
    full_search_interval: float = 4.0  # seconds after which even a still tile is searched, as a hand may be missed
    close_up_tiles: int = 2  # in each search beside a close-up, whose arm and body keep several tiles changing
    changed_level: float = 20.0  # of 255, in any colour of a cell; above a camera's noise and most flicker
    own_change_reach: float = 1.3  # radii around a followed hand, within which a change is that hand's own
    offline_search_interval: float = 0.1  # seconds, in a whole video, where nobody waits for each frame
    probation: float = 0.2  # seconds for which a new hand's side is judged in every frame; later only in searches
    longest_gap: float = 0.5  # seconds for which something that is not seen keeps its id
    longest_pause: float = 2.0  # seconds between two frames, beyond which they have nothing to do with each other
    shortest_appearance: float = 0.3  # seconds; when the whole video is known, a briefer one is taken for a mistake
    assumed_detector_logit: float = 0.0  # even odds, about what it gives a real hand, where it has not run
    assumed_name_chance: float = 0.8  # in place of the locator's, for an object that is followed
    min_hand_chance: float = 0.15  # for a followed hand to stay; half of what a new one needs
    min_name_chance: float = 0.2  # under it, a followed object is doubtful; half of what a new one needs
    longest_doubt: float = 0.2  # seconds for which a doubtful object is still followed; fingers hide it for a moment
    sure_name_chance: float = 0.8  # at which a search does not look for another object in that hand
    match_reach: float = 1.0  # widths between two sightings of one thing, on top of what it can move
    top_speed: float = 15.0  # widths a second
    other_side_cost: float = 0.5  # widths that a hand of the other side counts as
    staleness_cost: float = 1.0  # widths that each second without a sighting counts as
    velocity_memory: float = 0.1  # seconds over which velocity is averaged
    pose_memory: float = 0.2  # seconds over which earlier poses choose among an object's symmetric ones
    shape_interval: float = 0.1  # seconds between the views that improve an unnamed shape; nearer ones add nothing
    shape_memory: float = 5.0  # seconds after which a view counts a third, so that early mistakes fade
    unseen_weight: float = 0.02  # of a surface that faces the camera or away, where one on the outline weighs 1
    least_elongation: float = 0.2  # of an outline, from 0 to 1; a rounder one cannot show a turn, and follows the hand
    min_grasp_fingers: int = 2  # that must touch unless the palm does; one alone is a poke
    grasp_delay: float = 0.15  # seconds of such a touch that make a grasp
    release_delay: float = 0.3  # seconds without a touch that make a release
    release_margin: float = 0.005  # metres beyond the contact threshold within which a grasp goes on
    harmless_penetration: float = 0.005  # metres that smoothing may push a hand into its object
    max_penetration: float = 0.008  # metres; a deeper one is undone even if the frame had it before smoothing
    smoothed_depth_error: float = 0.005  # metres between hand and object; a freer correction would bring jitter back
    collision_passes: int = 3  # of the solver, at most; each moves fingers only as far as is plausible


@dataclass(frozen=True)
class SmoothingConfig:
    """Cutoffs are in hertz: slower motion is kept, and faster motion is taken for noise."""

    # Live. Each cutoff is that of a thing at rest, and rises by its gain times the speed (the 1€ filter).
    live_across_cutoff: float = 2.0
    live_across_gain: float = 25.0  # for each radian a second of the line of sight
    live_depth_cutoff: float = 0.7
    live_depth_gain: float = 1.0  # for each e-fold change of depth a second
    live_turn_cutoff: float = 1.0
    live_turn_gain: float = 3.0  # for each unit a second of the rotation matrix, in the root mean square
    live_finger_cutoff: float = 1.5
    live_finger_gain: float = 30.0  # for each summed bone length a second, in the root mean square
    speed_cutoff: float = 1.0  # of the speed itself, or noise would pass for motion
    max_turn: float = 0.6  # radians that an object turns in one step; a pose farther off must last to be believed
    turn_patience: float = 0.2  # seconds that it must last
    # With the whole video, forwards and backwards.
    across_cutoff: float = 4.0
    depth_cutoff: float = 1.5
    turn_cutoff: float = 3.0
    finger_cutoff: float = 4.0
    # A frame that is this much farther from its neighbours' median than usual counts half.
    across_outlier: float = 0.01  # radians
    depth_outlier: float = 0.02  # log ratio
    turn_outlier: float = 0.03  # of the rotation matrix, in the root mean square
    finger_outlier: float = 0.003  # summed bone lengths, in the root mean square


@dataclass(frozen=True)
class PipelineConfig:
    calibration: Calibration
    detection: DetectionConfig = DetectionConfig()
    locator: LocatorConfig = LocatorConfig()
    verification: VerificationConfig = VerificationConfig()
    hand: HandConfig = HandConfig()
    fusion: FusionConfig = FusionConfig()
    object: ObjectConfig = ObjectConfig()
    added: AddedConfig = AddedConfig()
    pose_fit: PoseFitConfig = PoseFitConfig()
    shape: ShapeConfig = ShapeConfig()
    association: AssociationConfig = AssociationConfig()
    collision: CollisionConfig = CollisionConfig()
    depth: DepthConfig = DepthConfig()
    tracking: TrackingConfig = TrackingConfig()
    smoothing: SmoothingConfig = SmoothingConfig()
    large: LargeConfig | None = None  # only in a bundle that has the large graphs

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=2) + "\n")


def _from_sections(sections: dict[str, Any]) -> PipelineConfig:
    calibration = Calibration(**{part: Logistic(**values) for part, values in sections.pop("calibration").items()})
    kinds: dict[str, Any] = {field.name: field.type for field in fields(PipelineConfig)} | {"large": LargeConfig}
    sections = {name: section for name, section in sections.items() if section is not None}
    for name, section in sections.items():
        for key, value in section.items():
            if not isinstance(value, int | float):
                raise ValueError(f"{name}.{key} must be a number; got {value!r}")
    return PipelineConfig(calibration, **{name: kinds[name](**section) for name, section in sections.items()})


def load_config(bundle: Bundle) -> PipelineConfig:
    """The bundle's own. One that has none takes that of the bundle whose detection stages it uses."""
    holder = bundle if CONFIG_FILE in bundle.manifest.files else bundle.detection
    path = holder.folder / CONFIG_FILE
    try:
        return _from_sections(json.loads(path.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        remedy = "Upgrade handhold if the model is newer, or correct the file."
        raise ModelError(f"Cannot read the configuration in {path}: {error}. {remedy}") from error
