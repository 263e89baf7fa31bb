//! The reasons in the conditions and the Kubernetes events that a member's agent writes or reports.

use crate::{Reason, Section, reasons};

/// The type of a copy's condition that says whether the agent could write it. The types of a RayService's own
/// conditions, `StoodDown` among them, are in `rayfleet_resources::ray`.
pub const APPLIED: &str = "Applied";

pub const SECTIONS: &[Section] = &[
    Section {
        title: "Why a RayService does not run its spec",
        introduction: "The reason of a RayService's or a copy's condition `Settled` or `Serving`, while that is not \
            true. `Ready` may also give `ValidationFailed` and `Initializing`, and `UpgradeInProgress` \
            the latter.",
        rows: UnhealthyReason::ROWS,
    },
    Section {
        title: "A RayService's other reasons",
        introduction: "The other reasons in the conditions of a RayService or a copy.",
        rows: RayServiceReason::ROWS,
    },
    Section {
        title: "Whether a copy was written",
        introduction: "The reasons of a copy's conditions `Applied` and `CompanionsAccepted`.",
        rows: AppliedReason::ROWS,
    },
    Section {
        title: "A RayCluster's conditions",
        introduction: "The reasons in a RayCluster's conditions, but for `ReplicaFailure`. `HeadPodReady` also \
            passes on the kubelet's and the scheduler's reasons.",
        rows: RayClusterReason::ROWS,
    },
    Section {
        title: "What the agent could not do for a RayCluster",
        introduction: "The reason of a RayCluster's condition `ReplicaFailure`.",
        rows: ReplicaFailureReason::ROWS,
    },
    Section {
        title: "A RayCluster's pods",
        introduction: "The word that starts a RayCluster's `status.reason` when a pod is at fault.",
        rows: PodFailureReason::ROWS,
    },
    Section {
        title: "Normal Kubernetes events",
        introduction: "The events of type `Normal` that the agent records on RayServices and RayClusters.",
        rows: NormalEvent::ROWS,
    },
    Section {
        title: "Kubernetes warning events",
        introduction: "The events of type `Warning` that the agent records on RayServices and RayClusters.",
        rows: WarningEvent::ROWS,
    },
];

reasons! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum UnhealthyReason {
        /// The RayService's spec is invalid, or has a field that the agent does not support. What already runs goes on
        /// serving.
        #[action = "Correct the field that the message names."]
        ValidationFailed = "ValidationFailed",
        /// The agent could not write one of the RayService's RayClusters or Services. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        ReconcileFailed = "ReconcileFailed",
        /// The RayCluster that is to run the spec is being created, or has not served yet.
        #[action = "Wait."]
        Initializing = "Initializing",
        /// The head pod is missing or not ready, or its dashboard has not answered yet.
        #[action = "Wait. If it lasts, read the head pod's events and log."]
        HeadNotReady = "HeadNotReady",
        /// The head's dashboard has failed several checks in a row. Workers may still serve.
        #[action = "Read the head's log, and check that the agent can reach the dashboard's port."]
        DashboardUnreachable = "DashboardUnreachable",
        /// The agent is sending the Serve config to Ray.
        #[action = "Wait."]
        SubmittingConfig = "SubmittingConfig",
        /// Ray did not accept the Serve config. The agent sends it again, with back-off.
        #[action = "Correct `serveConfigV2` as Ray's message says."]
        ConfigRefused = "ConfigRefused",
        /// Ray is starting the applications or their replicas.
        #[action = "Wait. If it lasts, check that the workers have the resources that replicas ask for."]
        Deploying = "Deploying",
        /// Ray reports an application as `UNHEALTHY` or `DEPLOY_FAILED`.
        #[action = "Read Ray's message and the replicas' logs, and correct the code or the config."]
        ApplicationFailed = "ApplicationFailed",
        /// A replica has failed its health check while it was being deployed. Ray replaces it, and may yet recover.
        #[action = "Wait. If it lasts, read the replicas' logs."]
        HealthCheckFailed = "HealthCheckFailed",
        /// The request of `health.probe` has got a status of 500 or above, or no answer, several times in a row.
        #[action = "Read the replicas' logs. If the copy is only slow, raise `health.probe.timeout`."]
        ProbeFailed = "ProbeFailed",
        /// The application has answered `health.probe` with a status from 300 to 499, and has never passed it.
        #[action = "Correct the probe's path, method, headers or body."]
        ProbeRefused = "ProbeRefused",
        /// Replicas run, but no Serve proxy is ready to take requests.
        #[action = "Check the pods' readiness and their `serve` port."]
        NoEndpoint = "NoEndpoint",
        /// A pod cannot be scheduled, a quota or a queue does not admit it, or no Ray node has room for a replica.
        #[action = "Add nodes, raise the quota or the workers' `maxReplicas`, or lower the requests."]
        NoRoom = "NoRoom",
        /// The RayCluster reports `ReplicaFailure`: a pod or a Service could not be created or deleted.
        #[action = "Read the message. Check the pod template, the quotas and the admission policies."]
        PodsRefused = "PodsRefused",
        /// A pod cannot pull its image.
        #[action = "Check the image's name and the pod's pull secrets."]
        ImagePullBackOff = "ImagePullBackOff",
        /// The kubelet cannot create a container, often because a Secret or ConfigMap that it names is missing.
        #[action = "Create what the message names, or correct the pod template."]
        CreateContainerError = "CreateContainerError",
        /// A container keeps crashing, or a group's pods keep dying.
        #[action = "Read the log of the pod that the message names."]
        CrashLoopBackOff = "CrashLoopBackOff",
        /// A RayCluster did not run the Serve config within the start-up deadline. If it had never served, its pods
        /// were removed.
        #[action = "Correct the cause in the message, or raise the deadline. Any edit tries again."]
        StartupDeadlineExceeded = "StartupDeadlineExceeded",
        /// Three fresh RayClusters have not cured the fault, so the agent starts no more.
        #[action = "Correct the cause in the message."]
        RotationLimitReached = "RotationLimitReached",
        /// The change needs a new RayCluster, and `upgradeStrategy.type` is `None`.
        #[action = "Delete the RayCluster, or change the strategy."]
        UpgradeDisabled = "UpgradeDisabled",
        /// KubeRay runs this RayService, and has not applied its latest spec.
        #[action = "Wait. If it lasts, read KubeRay's log."]
        WaitingForKubeRay = "WaitingForKubeRay",
    }
}

reasons! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum RayServiceReason {
        /// Ray runs exactly what the spec says.
        #[action = "No action is needed."]
        ConfigRunning = "ConfigRunning",
        /// The new RayCluster works, and the Services do not select it yet.
        #[action = "Wait."]
        Switching = "Switching",
        /// An incremental upgrade waits for the old RayCluster to reach its size, or for Ray to free the workers that one
        /// of the two no longer needs.
        #[action = "Wait. The upgrade goes on after 10 minutes at the latest."]
        Resizing = "Resizing",
        /// Both RayClusters are as a step of an incremental upgrade asks. The message has their sizes.
        #[action = "Wait. The control plane takes the next step."]
        StepReached = "StepReached",
        /// The applications have replicas that can answer. The message gives their number.
        #[action = "No action is needed."]
        ReplicasRunning = "ReplicasRunning",
        /// `target_capacity` is 0, as in a warm standby, so no replica runs.
        #[action = "To make it serve, raise `target_capacity` or `capacityPercent`."]
        NoCapacity = "NoCapacity",
        /// Kubernetes is evicting the head, or at least a quarter of the workers. Traffic goes to another copy.
        #[action = "No action is needed."]
        PodsEvicted = "PodsEvicted",
        /// The serve Service has an endpoint. That stays true when every replica is dead.
        #[action = "Look at `Serving` to learn whether requests can be answered."]
        NonZeroServeEndpoints = "NonZeroServeEndpoints",
        /// The serve Service has no endpoint.
        #[action = "Look at the reason of `Serving`."]
        ZeroServeEndpoints = "ZeroServeEndpoints",
        /// The service's first RayCluster missed its start-up deadline, and its pods were removed.
        #[action = "Correct the cause in the message, or raise the deadline. Any edit tries again."]
        InitializingTimeout = "InitializingTimeout",
        /// A second RayCluster is starting beside the active one, for an upgrade or a rotation.
        #[action = "Wait. `Settled` says what the new RayCluster is waiting for."]
        BothActivePendingClustersExist = "BothActivePendingClustersExist",
        /// No upgrade or rotation is under way.
        #[action = "No action is needed."]
        NoPendingCluster = "NoPendingCluster",
        /// `suspend` is set, and the RayClusters are draining or being deleted.
        #[action = "Wait."]
        SuspendInProgress = "SuspendInProgress",
        /// `suspend` is set, and no RayCluster is left.
        #[action = "Unset `suspend` to resume."]
        SuspendComplete = "SuspendComplete",
        /// The RayService was suspended, and no longer is.
        #[action = "No action is needed."]
        RayServiceResumed = "RayServiceResumed",
        /// KubeRay runs in the cluster too, so the agent's own reconcilers have stopped. This is the reason of
        /// `StoodDown`.
        #[action = "Remove KubeRay, or start the agent with `--ray-operator=external`."]
        KubeRayPresent = "KubeRayPresent",
    }
}

reasons! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum AppliedReason {
        /// The agent has written the copy's RayService and ConfigMaps.
        #[action = "No action is needed."]
        Applied = "Applied",
        /// The agent could not write the copy, as when its name is taken or its namespace is closed to the fleet. It
        /// keeps trying.
        #[action = "Read the message. To take over an existing object, apply with `--adopt`."]
        ApplyFailed = "ApplyFailed",
        /// The agent could not write a companion. It keeps trying.
        #[action = "Read the message. Check the object, the kind's CRD, the quotas and the agent's rights."]
        CompanionFailed = "CompanionFailed",
        /// The member does not accept the kind of some companions, so the copy runs without them.
        #[action = "Add the kind to that agent's `acceptedKinds`, or create the objects in the member."]
        KindNotAccepted = "KindNotAccepted",
    }
}

reasons! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum RayClusterReason {
        /// The head pod is ready.
        #[action = "No action is needed."]
        HeadPodRunningAndReady = "HeadPodRunningAndReady",
        /// There is no head pod.
        #[action = "Wait. If it lasts, look at `ReplicaFailure` and `suspend`."]
        HeadPodNotFound = "HeadPodNotFound",
        /// The head pod is being deleted.
        #[action = "Wait."]
        Terminating = "Terminating",
        /// The head pod is not ready, and Kubernetes gives no reason.
        #[action = "Wait. If it lasts, read the head pod's events."]
        Unknown = "Unknown",
        /// Every pod has been ready at the same time. This stays until a suspend.
        #[action = "No action is needed."]
        AllPodRunningAndReadyFirstTime = "AllPodRunningAndReadyFirstTime",
        /// Not every pod has been ready yet.
        #[action = "Wait. If it lasts, read the RayCluster's `status.reason`."]
        RayClusterPodsProvisioning = "RayClusterPodsProvisioning",
        /// The condition of this name is true while pods are being removed for `suspend`.
        #[action = "No action is needed."]
        RayClusterSuspending = "RayClusterSuspending",
        /// The condition of this name is true once `suspend` has removed every pod.
        #[action = "Unset `suspend` to resume."]
        RayClusterSuspended = "RayClusterSuspended",
    }
}

reasons! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum ReplicaFailureReason {
        /// The RayCluster's spec is invalid, or has a field that the agent does not support. Running pods are left as
        /// they are.
        #[action = "Correct the field that the message names."]
        InvalidRayClusterSpec = "InvalidRayClusterSpec",
        /// Another RayCluster keeps its state in the same Redis and storage namespace, so this one gets no pods.
        #[action = "Remove `externalStorageNamespace`, or give each RayCluster its own."]
        StorageNamespaceInUse = "StorageNamespaceInUse",
        /// The agent could not create or update one of the RayCluster's Services. It keeps trying.
        #[action = "Read the message. Correct the Service's spec, or remove another Service of its name."]
        FailedCreateService = "FailedCreateService",
        /// The agent could not delete a Service that the RayCluster no longer needs. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        FailedDeleteService = "FailedDeleteService",
        /// The agent could not create or update the dashboard's Ingress. It keeps trying.
        #[action = "Read the message. Correct `ingressOptions`, or remove another Ingress of its name."]
        FailedCreateIngress = "FailedCreateIngress",
        /// The agent could not delete an Ingress that has been switched off. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        FailedDeleteIngress = "FailedDeleteIngress",
        /// The agent could not write the RayCluster's NetworkPolicies, and makes no pod until it can.
        #[action = "Read the message. Turn on the feature gate `RayClusterNetworkPolicy`, or correct the rules."]
        FailedCreateNetworkPolicy = "FailedCreateNetworkPolicy",
        /// The agent could not write Volcano's PodGroup, and makes no pod until it can.
        #[action = "Read the message. Install Volcano, or remove the agent's `--batch-scheduler`."]
        FailedCreatePodGroup = "FailedCreatePodGroup",
        /// The agent could not create the head pod, or the Secret or RBAC objects that the head needs. It keeps trying.
        #[action = "Read the message. Check the pod template, the quotas and the admission policies."]
        FailedCreateHeadPod = "FailedCreateHeadPod",
        /// The agent could not create a worker pod. It keeps trying.
        #[action = "Read the message. Check the pod template, the quotas and the admission policies."]
        FailedCreateWorkerPod = "FailedCreateWorkerPod",
        /// The agent could not delete a head pod, or take it out of the head's Service. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        FailedDeleteHeadPod = "FailedDeleteHeadPod",
        /// The agent could not delete a worker pod. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        FailedDeleteWorkerPod = "FailedDeleteWorkerPod",
        /// The agent could not delete the pods of a RayCluster that is being suspended. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        FailedDeleteAllPods = "FailedDeleteAllPods",
    }
}

reasons! {
    /// Ordered with the worst first.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub enum PodFailureReason {
        /// A pod cannot pull its image.
        #[action = "Check the image's name and the pod's pull secrets."]
        ImagePullBackOff = "ImagePullBackOff",
        /// The kubelet cannot create a container, often because a Secret or ConfigMap that it names is missing.
        #[action = "Create what the message names, or correct the pod template."]
        CreateContainerError = "CreateContainerError",
        /// A container keeps crashing, or a group's pods keep dying.
        #[action = "Read the log of the pod that the message names."]
        CrashLoopBackOff = "CrashLoopBackOff",
        /// No node can take the pod. The pod stays, so that a node autoscaler can add one.
        #[action = "Add nodes, or change the pod's requests, selectors or tolerations."]
        Unschedulable = "Unschedulable",
    }
}

reasons! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum NormalEvent {
        /// The agent created a RayCluster for the RayService.
        #[action = "No action is needed."]
        CreatedRayCluster = "CreatedRayCluster",
        /// The agent changed a RayCluster's worker groups in place, or suspended or resumed it.
        #[action = "No action is needed."]
        UpdatedRayCluster = "UpdatedRayCluster",
        /// The RayService's Services now select another RayCluster.
        #[action = "No action is needed."]
        SwitchedRayCluster = "SwitchedRayCluster",
        /// The agent deleted a RayCluster that the RayService no longer needs.
        #[action = "No action is needed."]
        DeletedRayCluster = "DeletedRayCluster",
        /// Ray accepted the Serve config.
        #[action = "No action is needed."]
        UpdatedServeApplications = "UpdatedServeApplications",
        /// The agent put the head pod into the serve Service, or took it out.
        #[action = "No action is needed."]
        UpdatedHeadPodServeLabel = "UpdatedHeadPodServeLabel",
        /// The agent created a head pod.
        #[action = "No action is needed."]
        CreatedHeadPod = "CreatedHeadPod",
        /// The agent deleted a head pod. The message says why.
        #[action = "No action is needed."]
        DeletedHeadPod = "DeletedHeadPod",
        /// The agent created a worker pod.
        #[action = "No action is needed."]
        CreatedWorkerPod = "CreatedWorkerPod",
        /// The agent deleted a worker pod. The message says why.
        #[action = "No action is needed."]
        DeletedWorkerPod = "DeletedWorkerPod",
        /// The agent created a Service.
        #[action = "No action is needed."]
        CreatedService = "CreatedService",
        /// The agent updated a Service.
        #[action = "No action is needed."]
        UpdatedService = "UpdatedService",
        /// The agent deleted a Service.
        #[action = "No action is needed."]
        DeletedService = "DeletedService",
        /// The agent created the dashboard's Ingress.
        #[action = "No action is needed."]
        CreatedIngress = "CreatedIngress",
        /// The agent updated the dashboard's Ingress.
        #[action = "No action is needed."]
        UpdatedIngress = "UpdatedIngress",
        /// The agent deleted the dashboard's Ingress.
        #[action = "No action is needed."]
        DeletedIngress = "DeletedIngress",
        /// The agent created a NetworkPolicy for the RayCluster's `networkPolicy`.
        #[action = "No action is needed."]
        CreatedNetworkPolicy = "CreatedNetworkPolicy",
        /// The agent updated a NetworkPolicy for the RayCluster's `networkPolicy`.
        #[action = "No action is needed."]
        UpdatedNetworkPolicy = "UpdatedNetworkPolicy",
        /// The agent deleted a NetworkPolicy for the RayCluster's `networkPolicy`.
        #[action = "No action is needed."]
        DeletedNetworkPolicy = "DeletedNetworkPolicy",
        /// The agent created the Secret with Ray's token.
        #[action = "No action is needed."]
        CreatedSecret = "CreatedSecret",
        /// The agent created the ServiceAccount of Ray's autoscaler.
        #[action = "No action is needed."]
        CreatedServiceAccount = "CreatedServiceAccount",
        /// The agent created the Role of Ray's autoscaler.
        #[action = "No action is needed."]
        CreatedRole = "CreatedRole",
        /// The agent created the RoleBinding of Ray's autoscaler.
        #[action = "No action is needed."]
        CreatedRoleBinding = "CreatedRoleBinding",
        /// The agent updated the RoleBinding of Ray's autoscaler.
        #[action = "No action is needed."]
        UpdatedRoleBinding = "UpdatedRoleBinding",
        /// The agent started the Job that erases a deleted RayCluster's keys from Redis.
        #[action = "No action is needed."]
        CreatedRedisCleanupJob = "CreatedRedisCleanupJob",
        /// A RayCluster that was `unhealthy` is `ready` again.
        #[action = "No action is needed."]
        Recovered = "Recovered",
    }
}

reasons! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum WarningEvent {
        /// The RayService's spec is invalid, or has a field that the agent does not support.
        #[action = "Correct the field that the message names."]
        InvalidRayServiceSpec = "InvalidRayServiceSpec",
        /// The spec is valid, but a part of it may not do what you expect.
        #[action = "Read the message."]
        RayServiceSpecWarning = "RayServiceSpecWarning",
        /// The agent could not write one of the RayService's RayClusters or Services. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        ReconcileFailed = "ReconcileFailed",
        /// Ray did not accept the Serve config. The agent sends it again, with back-off.
        #[action = "Correct `serveConfigV2` as Ray's message says."]
        FailedToUpdateServeApplications = "FailedToUpdateServeApplications",
        /// A RayCluster that once worked has kept failing, so the agent starts a fresh one.
        #[action = "Read the message, and correct the cause if it comes back."]
        RotatingRayCluster = "RotatingRayCluster",
        /// A RayCluster missed its start-up deadline while no other served, and its pods were removed.
        #[action = "Correct the cause in the message, or raise the deadline. Any edit tries again."]
        RayServiceInitializingTimeout = "RayServiceInitializingTimeout",
        /// A new RayCluster missed its start-up deadline, and its pods were removed. The active one stays.
        #[action = "Correct the cause in the message, or raise the deadline. Any edit tries again."]
        StartupDeadlineExceeded = "StartupDeadlineExceeded",
        /// A replaced RayCluster is kept, because a Service still selects it.
        #[action = "Delete the Service that the message names, or change its selector."]
        RayClusterStillSelected = "RayClusterStillSelected",
        /// KubeRay runs in the cluster too, so the agent's own reconcilers have stopped.
        #[action = "Remove KubeRay, or start the agent with `--ray-operator=external`."]
        StoodDown = "StoodDown",
        /// A RayCluster that was `ready` has a head that is not, or a pod that cannot run.
        #[action = "Read the message, and the log of the pod that it names."]
        Unhealthy = "Unhealthy",
        /// A deleted RayCluster's keys could not be erased from Redis, and its finalizer was released.
        #[action = "Delete the keys that the message names."]
        ForceDeletedStuckCluster = "ForceDeletedStuckCluster",
        /// The RayCluster's spec is invalid, or has a field that the agent does not support. Running pods are left as
        /// they are.
        #[action = "Correct the field that the message names."]
        InvalidRayClusterSpec = "InvalidRayClusterSpec",
        /// Another RayCluster keeps its state in the same Redis and storage namespace, so this one gets no pods.
        #[action = "Remove `externalStorageNamespace`, or give each RayCluster its own."]
        StorageNamespaceInUse = "StorageNamespaceInUse",
        /// The agent could not create or update one of the RayCluster's Services. It keeps trying.
        #[action = "Read the message. Correct the Service's spec, or remove another Service of its name."]
        FailedToCreateService = "FailedToCreateService",
        /// The agent could not delete a Service that the RayCluster no longer needs. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        FailedToDeleteService = "FailedToDeleteService",
        /// The agent could not create or update the dashboard's Ingress. It keeps trying.
        #[action = "Read the message. Correct `ingressOptions`, or remove another Ingress of its name."]
        FailedToCreateIngress = "FailedToCreateIngress",
        /// The agent could not delete an Ingress that has been switched off. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        FailedToDeleteIngress = "FailedToDeleteIngress",
        /// The agent could not write the RayCluster's NetworkPolicies, and makes no pod until it can.
        #[action = "Read the message. Turn on the feature gate `RayClusterNetworkPolicy`, or correct the rules."]
        FailedToCreateNetworkPolicy = "FailedToCreateNetworkPolicy",
        /// The agent could not write Volcano's PodGroup, and makes no pod until it can.
        #[action = "Read the message. Install Volcano, or remove the agent's `--batch-scheduler`."]
        FailedToCreatePodGroup = "FailedToCreatePodGroup",
        /// The agent could not write or delete the RayCluster's PodDisruptionBudget. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        FailedToUpdateDisruptionBudget = "FailedToUpdateDisruptionBudget",
        /// The agent could not create the head pod, or the Secret or RBAC objects that the head needs. It keeps trying.
        #[action = "Read the message. Check the pod template, the quotas and the admission policies."]
        FailedToCreateHeadPod = "FailedToCreateHeadPod",
        /// The agent could not create a worker pod. It keeps trying.
        #[action = "Read the message. Check the pod template, the quotas and the admission policies."]
        FailedToCreateWorkerPod = "FailedToCreateWorkerPod",
        /// The agent could not delete a head pod, or take it out of the head's Service. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        FailedToDeleteHeadPod = "FailedToDeleteHeadPod",
        /// The agent could not delete a worker pod. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        FailedToDeleteWorkerPod = "FailedToDeleteWorkerPod",
        /// The agent could not delete the pods of a RayCluster that is being suspended. It keeps trying.
        #[action = "Read the message. Check the agent's rights and the admission policies."]
        FailedToDeleteAllPods = "FailedToDeleteAllPods",
    }
}

impl ReplicaFailureReason {
    /// The event that is recorded when the condition appears.
    pub fn event(self) -> WarningEvent {
        match self {
            Self::InvalidRayClusterSpec => WarningEvent::InvalidRayClusterSpec,
            Self::StorageNamespaceInUse => WarningEvent::StorageNamespaceInUse,
            Self::FailedCreateService => WarningEvent::FailedToCreateService,
            Self::FailedDeleteService => WarningEvent::FailedToDeleteService,
            Self::FailedCreateIngress => WarningEvent::FailedToCreateIngress,
            Self::FailedDeleteIngress => WarningEvent::FailedToDeleteIngress,
            Self::FailedCreateNetworkPolicy => WarningEvent::FailedToCreateNetworkPolicy,
            Self::FailedCreatePodGroup => WarningEvent::FailedToCreatePodGroup,
            Self::FailedCreateHeadPod => WarningEvent::FailedToCreateHeadPod,
            Self::FailedCreateWorkerPod => WarningEvent::FailedToCreateWorkerPod,
            Self::FailedDeleteHeadPod => WarningEvent::FailedToDeleteHeadPod,
            Self::FailedDeleteWorkerPod => WarningEvent::FailedToDeleteWorkerPod,
            Self::FailedDeleteAllPods => WarningEvent::FailedToDeleteAllPods,
        }
    }
}
